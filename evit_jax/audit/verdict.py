"""An audit's figures in plain words. No sentence calls anything safe: a better attack may find more."""

import textwrap
from typing import Any

from evit_base.text import printable_name
from evit_jax.cipher.report import counted

_NAMED = 3


def verdict(figures: dict[str, Any]) -> dict[str, Any]:
    """A `summary` of what a server learns under the default scheme, and the `findings` behind it."""
    paper, shuffled, sealed = (figures["schemes"][name] for name in ("paper", "shuffled", "sealed"))
    jigsaw, powers = shuffled["unshuffling"], []
    if _finds_photos(shuffled):
        powers.append("pick out a photo that it has a copy of")
    if _tells_kinds(shuffled):
        powers.append("tell what kind of photo a file is")
    if jigsaw and jigsaw["restored"]:
        powers.append("redraw the layout of some")
    if powers:
        able = ", and ".join(filter(None, [", ".join(powers[:-1]), powers[-1]]))
        summary = f"The default scheme does not keep these photos secret. With no key, a server can {able}."
    else:
        summary = (
            "These photos are too few or too alike to measure the attacks, which does not make them safe. "
            "The default scheme lets a server find a photo that it has a copy of, and tell which are alike."
        )
    helps = ", which already helps a server here" * (_finds_photos(sealed) or _tells_kinds(sealed))
    summary += f" To hide the pictures, encrypt with --scheme sealed. Their sizes still show{helps}."
    findings = [
        _known_photos(shuffled),
        _kinds(shuffled),
        *_layouts(jigsaw, figures["flat_photos"], figures["photos"]),
        "Under --scheme paper no block is moved, so anyone can draw a photo's outline: these have a likeness "
        f"of {paper['outline_likeness']:z.2f}, where 1 is the same shapes.",
        _sizes(sealed),
    ]
    return {"summary": summary, "findings": findings}


def verdict_text(said: dict[str, Any], width: int = 100) -> str:
    """A verdict for the terminal, with its summary last, where the eye rests."""

    def fill(text: str, first: str, rest: str) -> str:
        return textwrap.fill(
            text, width, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
        )

    findings = "\n".join(fill(finding, "- ", "  ") for finding in said["findings"])
    return f"{findings}\n\n{fill(said['summary'], 'Verdict: ', '')}"


def _percent(share: float) -> str:
    """A small share keeps its digits, so that a leak never reads as none."""
    return f"{100 * share:.2g}%" if share < 0.1 else f"{share:.0%}"


def _beats(score: float, chance: float) -> bool:
    return score > chance + 1e-9


def _finds_photos(scheme: dict[str, Any]) -> bool:
    known = scheme["known_photo"]
    return _beats(max(known["same"], known["resaved"], known["cropped"]), known["chance"])


def _tells_kinds(scheme: dict[str, Any]) -> bool:
    labels, search = scheme["label_prediction"], scheme["search"]
    return bool(labels) and (
        _beats(labels["accuracy"], labels["chance"]) or _beats(search["same_label"], search["chance"])
    )


def _known_photos(scheme: dict[str, Any]) -> str:
    known = scheme["known_photo"]
    same, resaved, cropped, chance = (
        _percent(known[name]) for name in ("same", "resaved", "cropped", "chance")
    )
    return (
        f"A server that has a photo finds its file among {known['archive']:,} in {same} of tries: {resaved} "
        f"from a copy saved again, and {cropped} from a cropped one. Guessing gets {chance}."
    )


def _kinds(scheme: dict[str, Any]) -> str:
    if not (labels := scheme["label_prediction"]):
        return (
            "Whether it can tell kinds of photo apart was not measured, for want of subfolders or --labels. "
            "Assume that it can."
        )
    return (
        f"Given examples, it names the label of {_percent(labels['accuracy'])} of the others, where guessing "
        f"gets {_percent(labels['chance'])}. With none, the file that it finds most alike has the same label "
        f"for {_percent(scheme['search']['same_label'])}."
    )


def _layouts(jigsaw: dict[str, Any] | None, flat: int, photos: int) -> list[str]:
    if not jigsaw:
        said = ["Undoing the shuffle was not tried: it needs a second photo to learn from."]
    else:
        restored = [printable_name(name) for name in jigsaw["restored"]]
        names = ", ".join(restored[:_NAMED]) + " and others" * (len(restored) > _NAMED)
        tried = counted(jigsaw["tried"], "photo")
        result = f"nearly restored the layout of {len(restored)} of {tried} tried: {names}"
        best = jigsaw["best_likeness_tried"]
        rough = f"reached a likeness of up to {best:z.2f} for {tried} tried, where 1 is the same shapes"
        said = [f"A brief attempt to undo the shuffle {result if restored else rough}."]
    if flat:
        said.append(
            f"{flat:,} of the {counted(photos, 'photo')} {'has' if flat == 1 else 'have'} large plain areas, "
            "as screenshots and documents do. The shuffle hides those poorly: expect a server to see where "
            "their text and pictures lie."
        )
    return said


def _sizes(sealed: dict[str, Any]) -> str:
    known, labels = sealed["known_photo"], sealed["label_prediction"]
    kinds = f", and names the label of {_percent(labels['accuracy'])}" if labels else ""
    return (
        "Under --scheme sealed, by size alone, a server finds a file that it has in "
        f"{_percent(known['same'])} of tries{kinds}. It also sees when files arrive and are fetched, which "
        "is not measured here."
    )
