"""Works through a batch of files, and reports what became of each."""

import errno
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from tqdm import tqdm

from evit_base.errors import NO_ROOM, EvitError, printable_name
from evit_base.workers import Workers
from evit_jax.cipher.keys import Key, SharedKeys, WrongKeyError

logger = logging.getLogger(__name__)

DONE, SKIPPED, FAILED, LOCKED = "done", "skipped", "failed", "locked"
VIEWS = "training views"


class DiskError(EvitError):
    """The output's disk takes no more, which would fail every file, and so ends the batch."""


class Outcome(NamedTuple):
    """`note` is the kind of success, the kind of file skipped, or the cause of the failure."""

    name: str
    state: str
    note: str
    value: Any = None


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def attempt(work: Callable[[str], Outcome], name: str) -> Outcome:
    """Turns one file's error into its outcome."""
    try:
        return work(name)
    except DiskError:
        raise
    except WrongKeyError as error:
        return Outcome(name, LOCKED, str(error))
    except EvitError as error:
        return Outcome(name, FAILED, str(error))
    except UnicodeError:
        return Outcome(name, FAILED, "its name cannot be written in this locale: set PYTHONUTF8=1")
    except MemoryError:
        return Outcome(name, FAILED, "not enough memory: free some, or use fewer --jobs")
    except OSError as error:
        return Outcome(name, FAILED, _cause(error, name))


def _cause(error: OSError, name: str) -> str:
    """It names the path at fault where that is not the file in hand, as when the output cannot be written."""
    path, cause = str(error.filename2 or error.filename or ""), error.strerror or str(error)
    where = f"{printable_name(path)}: " if path else ""
    if error.errno in NO_ROOM:
        raise DiskError(f"{where}{cause}: make room, then run again to finish") from None
    if error.errno == errno.EROFS:
        raise DiskError(f"{where}{cause}: mount it for writing, then run again to finish") from None
    if error.filename2:
        return f"{where}{cause}" + (": make its folder writable" if error.errno == errno.EACCES else "")
    cure = ": get the right to it, and run again" if error.errno == errno.EACCES else ""
    return f"{'' if f'/{path}'.endswith(f'/{name}') else where}{cause}{cure}"


@dataclass
class Report:
    """The counts of a batch.

    Attributes:
        done: Successes, by kind.
        skipped: Files that the batch was not for, by kind.
        failed: The cause of each failure, by file. Each has been logged.
        locked: Cipher files that the key does not open, by cause.
    """

    done: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    failed: dict[str, str] = field(default_factory=dict)
    locked: dict[str, list[str]] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return not self.failed and not self.locked

    def add(self, outcome: Outcome) -> None:
        if outcome.state == FAILED:
            self.failed[outcome.name] = outcome.note
            with tqdm.external_write_mode(file=sys.stderr):
                logger.error("%s: %s", printable_name(outcome.name), outcome.note)
        elif outcome.state == LOCKED:
            self.locked.setdefault(outcome.note, []).append(outcome.name)
        else:
            (self.done if outcome.state == DONE else self.skipped)[outcome.note] += 1

    def settle_locked(self, key: Key) -> None:
        """With a share file, the images that were not shared are no failure, so long as some were."""
        if isinstance(key, SharedKeys) and self.done and self.locked:
            self.skipped["not shared with you"] = sum(map(len, self.locked.values()))
            self.locked.clear()

    def summary(self) -> str:
        """One line that accounts for every file."""
        parts = [f"{number:,} {kind}" for kind, number in self.done.items()]
        if failures := len(self.failed) + sum(map(len, self.locked.values())):
            parts.append(f"{failures:,} failed")
        if self.skipped:
            common = self.skipped.most_common(12)
            kinds = [f"{number:,} {printable_name(kind)}" for kind, number in common]
            if rest := self.skipped.total() - sum(number for _, number in common):
                kinds.append(f"{rest:,} other")
            parts.append(f"{counted(self.skipped.total(), 'file')} skipped ({', '.join(kinds)})")
        return ", ".join(parts)

    def log(self, remark: str = "") -> None:
        """Logs the summary. A wrong key gets one line however many files it failed to open."""
        for cause, names in self.locked.items():
            more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
            logger.error("%s%s: %s", ", ".join(map(printable_name, names[:3])), more, cause)
        if self.done or len(self.failed) > 1 or (self.skipped and remark):
            logger.info("%s%s", self.summary(), remark)


def progress(outcomes: Iterable[Outcome], total: int, verb: str) -> Iterator[Outcome]:
    """Shows a bar, on a terminal, as `outcomes` arrive."""
    yield from tqdm(outcomes, desc=verb, total=total, unit="file", disable=None, leave=False)


@contextmanager
def attempt_each(
    work: Callable[[str], Outcome], names: Iterable[str], total: int, verb: str, workers: Workers | None
) -> Iterator[Iterator[Outcome]]:
    """`attempt` of each name, in order and with `progress`. The workers stop when the block ends."""
    with closing((workers or Workers()).map(partial(attempt, work), names, total)) as outcomes:
        yield progress(outcomes, total, verb)
