"""The attack on the shuffle, from training to score."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from evit_base.workers import Workers
from evit_jax.audit.collection import own_features
from evit_jax.audit.jigsaw import reassemble, right_neighbours, share_of_right_pairs
from evit_jax.audit.neighbours import Guess, NeighbourModel
from evit_jax.audit.outlines import best_mirror, detail, grid_shape, likeness, outline
from evit_jax.audit.specimens import Specimen
from evit_jax.cipher.encryption import make_view
from evit_jax.jpeg.rendition import render, resize
from input_pipeline.records import BLOCKS

logger = logging.getLogger(__name__)

#: From this likeness on, a layout counts as nearly restored.
RESTORED = 0.7
_MIN_TRAINING = 400
_FLAT_PUZZLES = 6


class Unshuffled(NamedTuple):
    """The result of `unshuffle`.

    Attributes:
        outlines: What it drew of the first targets.
        likest: Every photo that it laid out, with what it drew, the likest first.
    """

    figures: dict[str, Any]
    outlines: list[np.ndarray]
    likest: Sequence[tuple[Specimen, np.ndarray]] = ()


def _train(own: Sequence[Specimen], steps: int, seed: int) -> NeighbourModel:
    examples = [(one.schemes["paper"].lengths, one.plain.portrait) for one in own]
    draws = np.random.default_rng(seed)
    # A handful of photos would be learned by heart.
    for number in range(min(_MIN_TRAINING, 4 * steps) - len(own)):
        one = own[number % len(own)]
        view = render(make_view(one.picture, draws, number // len(own)), one.plain.quality)
        examples.append((own_features(view)[0], view.portrait))
    lengths, portrait = map(np.stack, zip(*examples, strict=True))
    return NeighbourModel(lengths, portrait, steps, seed)


class _Solved(NamedTuple):
    outline: np.ndarray
    placed: float
    likeness: float
    likeness_to_another: float


def _solve(target: Specimen, guess: Guess, another: Specimen) -> _Solved:
    portrait, picture = target.plain.portrait, resize(target.picture)
    layout = reassemble(guess, portrait)
    cells = target.order[layout].reshape(grid_shape(portrait))
    drawn = outline(target.schemes["shuffled"].lengths[layout], portrait)
    # Most photos are busiest in the middle, so a layout is somewhat like any photo.
    truth, other = detail(picture), detail(another.picture.resize(picture.size))
    return _Solved(
        best := best_mirror(drawn, truth),
        share_of_right_pairs(cells[:, :-1], cells[:, 1:], portrait),
        likeness(best, truth),
        likeness(best_mirror(drawn, other), other),
    )


def _likenesses(solved: Sequence[_Solved]) -> dict[str, float]:
    return {
        "outline_likeness": float(np.mean([one.likeness for one in solved])),
        "best_outline_likeness": max(one.likeness for one in solved),
        "likeness_to_another_photo": float(np.mean([one.likeness_to_another for one in solved])),
        "laid_out": len(solved),
    }


def unshuffle(
    targets: Sequence[Specimen], own: Sequence[Specimen], steps: int, puzzles: int, seed: int
) -> Unshuffled:
    """Learns from `own`, guesses the neighbours in every target, and lays out the first `puzzles` of them.

    Flat pictures are the easiest, and a sample may miss them, so a few are laid out wherever they come.
    The attack sees a target's shuffled lengths and its orientation. The rest serves only to score it.
    """
    model, sample = _train(own, steps, seed), range(min(puzzles, len(targets)))
    logger.info("3/3 Putting the blocks back")
    flat = [number for number, target in enumerate(targets) if target.flat]
    wanted = {*sample, *flat[: min(puzzles, _FLAT_PUZZLES)]}

    def attack(number: int) -> tuple[float, _Solved | None]:
        target = targets[number]
        guess = model(target.schemes["shuffled"].lengths, target.plain.portrait)
        rights = target.order[right_neighbours(guess)]
        guessed = share_of_right_pairs(target.order, rights, target.plain.portrait)
        return guessed, _solve(target, guess, own[number % len(own)]) if number in wanted else None

    results = Workers().map(attack, range(len(targets)), len(targets))
    guessed, attempts = zip(
        *tqdm(results, "unshuffling", len(targets), leave=False, disable=None), strict=True
    )
    solved = {number: one for number, one in enumerate(attempts) if one}
    best_first = sorted(solved, key=lambda number: -solved[number].likeness)
    figures = {
        "right_neighbours_guessed": float(np.mean(guessed)),
        "right_neighbours_in_layout": float(np.mean([solved[number].placed for number in sample])),
        "right_neighbours_by_chance": 1 / (BLOCKS - 1),
        **_likenesses([solved[number] for number in sample]),
        "trained_on": len(own),
        "guessed_for": len(guessed),
        "flat": _likenesses([solved[number] for number in flat if number in solved]) if flat else None,
        "tried": len(solved),
        "best_likeness_tried": solved[best_first[0]].likeness,
        "restored": [targets[number].name for number in best_first if solved[number].likeness >= RESTORED],
    }
    likest = [(targets[number], solved[number].outline) for number in best_first]
    return Unshuffled(figures, [solved[number].outline for number in sample], likest)
