"""Takes several small files through each stage of a job together.

For a small photo, a stage takes about as long as getting its code back into the processor's caches. So
`encrypt` is much quicker if it decodes a few, then resizes those, then seals them.
"""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial

from evit_jax.cipher.report import Outcome, attempt
from evit_jax.cipher.sources import Photo

#: A file's job. Between stages it yields about how many bytes it holds.
Steps = Generator[int, None, Outcome]

_GROUP = 16
_MOST_BYTES = 2 << 20
_GROUP_BYTES = 16 << 20
_WAITING = "waiting"


def finish(steps: Steps) -> Outcome:
    """Runs one job alone."""
    return _advance(steps, "", most=-1)


def _advance(steps: Steps, name: str, most: int = _MOST_BYTES) -> Outcome:
    """A large file waits for no other, so a group never holds much."""
    try:
        while next(steps) > most:
            pass
    except StopIteration as stop:
        return stop.value
    return Outcome(name, _WAITING, "", steps)


def in_lockstep(
    job: Callable[[str | Photo], Steps], files: Iterable[str | Photo | Outcome]
) -> Iterator[Outcome]:
    """The outcome of each file, given by its name or in hand, in order."""

    def start(file: str | Photo | Outcome) -> Outcome:
        if isinstance(file, Outcome):
            return file
        return attempt(partial(_advance, job(file)), file if isinstance(file, str) else file.name)

    # Once it has freed so large a block, glibc keeps a group's memory for the next, and is not given it anew.
    bytes(_GROUP_BYTES)
    started = map(start, files)
    while group := list(itertools.islice(started, _GROUP)):
        while waiting := [(at, each) for at, each in enumerate(group) if each.state == _WAITING]:
            for at, each in waiting:
                group[at] = attempt(partial(_advance, each.value), each.name)
        yield from group
