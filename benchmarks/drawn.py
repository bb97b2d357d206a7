"""Screenshots and scanned pages, drawn from a seed."""

import random
import string

from PIL import Image, ImageDraw


def _words(draws: random.Random, letters: int) -> str:
    return "".join(draws.choice(string.ascii_lowercase + "     ") for _ in range(letters)).capitalize()


def _phone(draws: random.Random) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    screen = Image.new("RGB", (1080, 2340), "white")
    draw = ImageDraw.Draw(screen)
    draw.rectangle((0, 0, 1080, 260), "#e8ebf0")
    draw.text((50, 30), f"{draws.randrange(24)}:{draws.randrange(60):02}", "black", font_size=44)
    draw.text((150, 150), _words(draws, 16), "black", font_size=56)
    draw.rounded_rectangle((50, 2170, 1030, 2280), 55, "#e8ebf0")
    return screen, draw


def post(photo: Image.Image, draws: random.Random) -> Image.Image:
    """The photo on a phone's screen, with comments below it."""
    screen, draw = _phone(draws)
    scale = min(1080 / photo.width, 1350 / photo.height)
    shown = photo.resize((round(photo.width * scale), round(photo.height * scale)), Image.Resampling.BICUBIC)
    screen.paste(shown, (540 - shown.width // 2, 320))
    for top in range(shown.height + 380, 2080, 90)[: draws.randint(2, 8)]:
        draw.text((50, top), _words(draws, draws.randint(15, 45)), "#222", font_size=42)
    return screen


def chat(draws: random.Random) -> Image.Image:
    """Messages to and fro on a phone's screen."""
    (screen, draw), top = _phone(draws), 310
    while (bottom := top + 60 * (lines := draws.randint(1, 5)) + 50) < 2140:
        width, mine = draws.randint(350, 780), draws.random() < 0.5
        left = 1040 - width if mine else 40
        draw.rounded_rectangle((left, top, left + width, bottom), 40, "#2b7de9" if mine else "#e5e5ea")
        text = "\n".join(_words(draws, width // 24 - 2) for _ in range(lines))
        draw.text((left + 30, top + 25), text, "white" if mine else "black", font_size=42, spacing=18)
        top = bottom + draws.randint(30, 120)
    return screen


def letter(draws: random.Random) -> Image.Image:
    """An A4 page with a heading and paragraphs."""
    page, top = Image.new("RGB", (1240, 1754), "white"), 280
    draw = ImageDraw.Draw(page)
    draw.text((130, 140), _words(draws, draws.randint(10, 28)), "black", font_size=56)
    end = draws.randint(900, 1600)
    while top + 36 * (lines := draws.randint(2, 9)) < end:
        text = "\n".join(_words(draws, 82 if line else 40) for line in reversed(range(lines)))
        draw.text((130, top), text, "black", font_size=24, spacing=12)
        top += 36 * lines + draws.randint(50, 140)
    return page
