"""Runs the commands and the Python examples of the README and the manual, as they are written there.

Each block of code runs in a folder of its own, on 24 small photos, and the tutorial's blocks run as one. What
a block reads and does not make is copied there first. Every model is tiny, training takes two steps, `URL` is
a server on loopback, and a launch is a dry run. A command is only parsed if it never ends, names another
machine or a download, or has a word in capitals for the reader to fill in.
"""

import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from contextlib import chdir
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

import evit_jax
from evit_jax.cli.main import build_parser, main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
#: For each name that the manual takes for granted, the command that makes it.
MADE = {
    "owner.key": "keygen owner.key",
    "cipher": "encrypt Pictures cipher --key owner.key --scheme shuffled --labels splits.csv",
    "vault": "encrypt Pictures vault --key owner.key",
    "features.npz": "extract cipher features.npz",
    "features": "extract cipher features",
    "a.npz": "extract cipher a.npz",
    "b.npz": "extract cipher b.npz",
    "run": "train vit-small-arcface --data features.npz --workdir run",
    "photos.npz": "embed cipher photos.npz",
    "vectors.parquet": "embed features.npz vectors.parquet",
    "wanted.npz": "embed cipher wanted.npz",
    "photos.index": "index cipher photos.index",
    "sealed.index": "index vault sealed.index --key owner.key --model siglip",
    "encoder.onnx": "export encoder.onnx --model histogram",
    "encoder.stablehlo": "export encoder.stablehlo --model histogram",
    "keys": "shield keygen keys",
    "gallery": "shield enroll photos.npz gallery --keys keys",
}
#: The function that does each of those commands' work.
FUNCTIONS = {
    "keygen": "generate_key(",
    "encrypt": "encrypt_tree(",
    "extract": "extract(",
    "train": "train(",
    "embed": "embed(",
    "index": "_index(",
}
# Two never end, a dry run leaves no status, and `compare` times the paper's model in PyTorch.
ONLY_PARSED = "serve", "browse", "status", "compare"
ELSEWHERE = re.compile(r"[A-Z]{3}|://|^0\.0\.0\.0$|^supervised\.pth$")
# A block that trains, needs a trained run, traces a step or starts a server takes seconds.
LONG = re.compile(r"\b(train|run|demo|experiment|plan|launch|audit|serve|URL)\b|127\.0\.0\.1")
# A closing phase would have each step traced and compiled twice.
SMALL_VIT = "width=16", "depth=1", "heads=1", "mlp=16", "huffman_width=16", "closing_share=0"
EXPERIMENT = '[[stages]]\nname = "h"\nconfig = "histogram"\nset = { model.width = 4 }\n'


class Block(NamedTuple):
    page: str
    line: int
    code: str

    def __str__(self):
        return f"{self.page}:{self.line}"


def blocks(language):
    return [
        Block(page.name, text.count("\n", 0, found.start()) + 1, found[1])
        for page in PAGES
        for text in [page.read_text("utf-8")]
        for found in re.finditer(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    ]


def command_blocks():
    found = [block for block in blocks("sh") if "evit " in block.code]
    steps = [block for block in found if block.page == "tutorial.md"]
    tutorial = steps[0]._replace(code="".join(step.code for step in steps))
    return [tutorial, *(block for block in found if block not in steps)]


def case(block):
    return pytest.param(block, id=str(block), marks=[pytest.mark.thorough] * bool(LONG.search(block.code)))


def commands(block):
    """The words of each line. What a synopsis has in brackets is left out."""
    lines = re.sub(r" \[--[^]]*]", "", block.code.replace("\\\n", "")).splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def shortening(config):
    sizes = [f"model.{size}" for size in SMALL_VIT] if config.startswith("vit") else []
    return ["steps=2", "batch_size=8", *sizes]


def tiny(words, siglip):
    words = [{"siglip": str(siglip), "256": "16"}.get(word, word) for word in words]
    if words[0] == "train":
        return [*words, *(f"--set={each}" for each in shortening(words[1]))]
    if words[0] == "audit":
        return [*words, "--steps=2", "--puzzles=1"]
    return [*words[:2], "--dry-run", *words[2:]] if words[0] == "launch" else words


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, photo_folder, tiny_siglip):
    """Gives the path of an input, which is made when it is first wanted, or None if there is none."""
    root = tmp_path_factory.mktemp("inputs")
    pictures = shutil.copytree(photo_folder, root / "Pictures")
    year = (pictures / "kind0").rename(pictures / "2024")
    for number, name in enumerate(("beach", "dunes")):
        (year / f"photo{number}.jpg").rename(year / f"{name}.jpg")
    for name in ("beach", "dog", "photo", "query"):
        shutil.copy(year / "beach.jpg", root / f"{name}.jpg")
    Image.open(year / "beach.jpg").save(root / "query.png")
    shutil.copytree(pictures, root / "photos")
    (root / "names.txt").write_text("".join(f"{folder.name}\n" for folder in pictures.iterdir()))
    rows = [f"{path.relative_to(pictures)},{path.parent.name}" for path in sorted(pictures.rglob("*.jpg"))]
    (root / "labels.csv").write_text("\n".join(["file,label", *rows]))
    splits = [f"{row},{'test' if number % 3 == 2 else 'train'}" for number, row in enumerate(rows)]
    (root / "splits.csv").write_text("\n".join(["file,label,split", *splits]))
    for name in ("faces", "wanted"):
        np.save(root / f"{name}.npy", np.random.default_rng(0).normal(size=(200, 96)))
    (root / "faces.csv").write_text("identity\n" + "".join(f"p{row % 20}\n" for row in range(200)))
    (root / "depth.toml").write_text(EXPERIMENT)
    zipfile.ZipFile(ROOT / "tests" / "cipher" / "published.zip").extractall(root / "published")
    (root / "published" / "wds").rename(root / "shards")
    shutil.copytree(ROOT / "examples", root / "examples")
    for block in blocks("python"):
        if named := re.match(r"# (\w+\.py)\n", block.code):
            (root / named[1]).write_text(block.code)

    @cache
    def find(name):
        if name in MADE:
            words = MADE[name].split()
            for word in set(words[1:]) - {name}:
                find(word)
            with chdir(root):
                assert main(tiny(words, tiny_siglip)) == 0, MADE[name]
        return root / name if re.fullmatch(r"\w[\w.]*", name) and (root / name).exists() else None

    return find


@pytest.fixture
def provide(inputs, tmp_path, monkeypatch):
    """Copies the input that a word names into the block's folder."""
    monkeypatch.chdir(tmp_path)

    def copy(word):
        name = word.rpartition("=")[2].partition("/")[0]
        if not Path(name).exists() and (found := inputs(name)):
            (shutil.copytree if found.is_dir() else shutil.copy)(found, name)

    return copy


@pytest.fixture
def server(tmp_path):
    """Starts a server when it is first called, and gives its address."""
    processes = []

    @cache
    def address(*arguments):
        command = [sys.executable, "-m", "evit_jax", "serve", *(arguments or ["served"]), "--port", "0"]
        processes.append(process := subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        return next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))

    yield address
    for process in processes:
        process.kill()
        process.communicate()


def makes(words, name):
    if words[words.index(name) - 1] == "--workdir":
        return True
    maker = MADE.get(name, "").split()
    kind = 2 if words[0] == "shield" else 1
    return maker[:kind] == words[:kind] and words.index(name) >= maker.index(name)


@pytest.mark.parametrize("block", list(map(case, command_blocks())))
def test_the_commands_run(block, provide, server, evit, tiny_siglip, monkeypatch):
    serving, complete = (), True
    for program, *words in commands(block):
        if program == "export":
            variable, files = words[0].split("=")
            monkeypatch.setenv(variable, files)
            for file in files.split(","):
                provide(file)
        if program != "evit":
            continue
        build_parser().parse_args([re.sub(r"^N$", "1", word) for word in words])
        words = ["URL" if word == "http://127.0.0.1:8000" else word for word in words]
        # What follows such a command may need what it would have made.
        complete &= not any(map(ELSEWHERE.search, set(words) - {"URL"}))
        if not complete:
            continue
        for word in words[1:]:
            if not makes(words, word):
                provide(word)
        if set(words[:2]) & set(ONLY_PARSED):
            serving = tuple(words[1:])
            continue
        done = evit(*(server(*serving) if word == "URL" else word for word in tiny(words, tiny_siglip)))
        assert done.status == 0, f"evit {shlex.join(words)}\n{done.err}"


# The page's server never ends. PostgreSQL's recipe has a slow test of its own.
@pytest.mark.parametrize(
    "block", [case(each) for each in blocks("python") if not re.search(r"browse\(|psycopg", each.code)]
)
def test_the_examples_run(block, provide, tiny_siglip, monkeypatch):
    read = evit_jax.read_config
    monkeypatch.setattr(
        evit_jax, "read_config", lambda name, changes=(): read(name, [*changes, *shortening(name)])
    )
    for name in re.findall(r'"([^"]+)"', block.code):
        function = FUNCTIONS.get(MADE.get(name, " ").split(" ")[0])
        if not (function and re.search(rf'{re.escape(function)}.*"{re.escape(name)}"', block.code)):
            provide(name)
    exec(compile(block.code.replace('"siglip"', repr(str(tiny_siglip))), str(block), "exec"), {})


@pytest.mark.parametrize(
    "page",
    [page for pattern in ("*.md", "docs/**/*.md", "weights/*/*.md") for page in sorted(ROOT.glob(pattern))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"]\(([^):#]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], (
                target
            )
