"""The rows of the paper's Tables 4 to 7, each as switches on a shipped config."""

from typing import Literal, NamedTuple

Size = Literal["compact", "paper"]

TITLES = {
    4: "Depth (MoCo)",
    5: "Augmentation, warm-up and the Huffman token (MoCo)",
    6: "ArcFace's scale and margin",
    7: "Backbone and input",
}
# 30 epochs of Corel10K's training photos. The embedding is the encoder's output alone, since the closed-form
# anchor and the class posterior would hide what a switch does to it.
COMPACT = ("steps=1640", "model.anchor=0", "model.posterior=0")
# One epoch, which is what a CPU can give a ResNet in a few minutes.
SHORT = ("steps=220", "batch_size=32", "log_every=20")


class Row(NamedTuple):
    """`switches` are `--set` options. With `pixels`, the run reads cipher pixels."""

    label: str
    objective: Literal["moco", "arcface"]
    switches: tuple[str, ...]
    pixels: bool = False


def table_rows(table: int, size: Size) -> list[Row]:
    """The runs behind one table."""
    if table == 4:
        depths = (4, 5, 6, 7) if size == "paper" else (1, 2, 3, 4)
        return [Row(f"L = {depth}", "moco", (f"model.depth={depth}",)) for depth in depths]
    if table == 5:
        return _additions(size)
    if table == 6:
        return [
            Row(
                f"s = {scale}, margin {margin}",
                "arcface",
                (f"arcface.scale={scale}", f"arcface.margin={margin}"),
            )
            for scale in (16, 32, 64)
            for margin in (0.1, 0.2, 0.3, 0.4)
        ]
    return _backbones(size)


def _additions(size: Size) -> list[Row]:
    unaugmented = ("augment.swap=0", "augment.splice=0") if size == "paper" else ("model.blocks=384",)
    cold, tokenless = "optimiser.warmup=0", "model.huffman_token=false"
    return [
        Row("none", "moco", (*unaugmented, cold, tokenless)),
        Row("+ augmentation", "moco", (cold, tokenless)),
        Row("+ warm-up", "moco", (tokenless,)),
        Row("+ Huffman token", "moco", ("model.huffman_token=true",)),
    ]


def _backbones(size: Size) -> list[Row]:
    # Pixels come without Huffman counts. The compact encoder whitens its input, so needs no telling.
    tokenless, pixels, resnet = "model.huffman_token=false", "model.pixels=true", "model.kind=resnet"
    backbones: list[tuple[str, tuple[str, ...], tuple[str, ...]]]
    if size == "paper":
        backbones = [("ResNet-50", (resnet,), (pixels,)), ("ViT", (), (tokenless, pixels))]
    else:
        narrow = (resnet, "model.channels=16", "augment.swap=0.3", "augment.splice=0.3", "moco.neighbours=0")
        backbones = [
            ("ResNet-50 at quarter width, short", narrow + SHORT, (pixels,)),
            ("compact", (), (tokenless,)),
        ]
    objectives: tuple[Literal["moco", "arcface"], ...] = ("moco", "arcface")
    return [
        row
        for objective in objectives
        for name, switches, for_pixels in backbones
        for row in (
            Row(f"{objective}, {name}, pixels", objective, switches + for_pixels, pixels=True),
            Row(f"{objective}, {name}, lengths", objective, switches),
        )
    ]
