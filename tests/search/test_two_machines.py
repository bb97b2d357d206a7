"""Two machines and a server go through random edits, deletions, pushes, pulls, kills and rot.

The model knows nothing of records. It only knows which version was made from which, as no machine does.
"""

import itertools
import random
from collections import Counter

import pytest

from evit_base.versions import Trash
from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.cipher.stored import write_cipher_file
from evit_jax.client.connection import RemoteStore
from evit_jax.client.pull import pull
from evit_jax.client.push import push
from evit_jax.jpeg.folder import Checksums, deletion_mark

IDS = ("a.jpg", "b.jpg", "trip/c.jpg")


class Killed(BaseException):
    pass


class Version:
    """A file's sound bytes, or None for a deletion, and all the versions that it was made from."""

    def __init__(self, data, parent):
        self.data, self.earlier = data, {parent, *parent.earlier} if parent else set()


NOTHING = Version(None, None)


class World:
    def __init__(self, root, index, url, key, rot, monkeypatch, seed):
        self.index, self.url, self.key, self.rot_file, self.patches = index, url, key, rot, monkeypatch
        self.draws, self.numbers, self.seen = random.Random(seed), itertools.count(), Counter()
        self.machines = [root / "desktop", root / "laptop"]
        self.held = {place: dict.fromkeys(IDS, NOTHING) for place in (*self.machines, "server")}
        # Versions that arrived as their sender was killed. It cannot know that a later one came from them.
        self.unconfirmed = set()
        for machine in self.machines:
            (machine / "trip").mkdir(parents=True)
            self.write(machine, f"{machine.name}.jpg")

    def write(self, machine, image):
        data = encrypt_bytes(b"photo %d" % next(self.numbers), self.key, image)
        (machine / image).parent.mkdir(exist_ok=True)
        write_cipher_file(Checksums(machine), image, [data], replacing=True)
        return data

    def path(self, place, image):
        if place != "server":
            return place / image if (place / image).exists() else None
        return (entry := self.index.entry(image)) and self.index.file_of(entry)

    def read(self, place):
        return {image: (path := self.path(place, image)) and path.read_bytes() for image in IDS}

    def trash(self, place):
        if place != "server":
            return [item.path.read_bytes() for item in Trash(place).items()]
        return [next(self.index.path.rglob(f"{item.name}.jpg")).read_bytes() for item in self.index.trashed()]

    def edit(self, machine, image):
        self.held[machine][image] = Version(self.write(machine, image), self.held[machine][image])

    def delete(self, machine, image):
        if self.held[machine][image].data:
            deletion_mark(machine, image).parent.mkdir(exist_ok=True)
            deletion_mark(machine, image).touch()
            (machine / image).unlink()
            self.held[machine][image] = Version(None, self.held[machine][image])

    def rot(self, machine, image):
        place = self.draws.choice([machine, "server"])
        if (data := self.held[place][image].data) and self.read(place)[image] == data:
            self.rot_file(self.path(place, image))

    def empty_trash(self, *_):
        self.index.empty_trash()

    def push(self, machine, _):
        delete = self.draws.random() < 0.6
        self.sync(
            machine,
            "server",
            delete,
            False,
            lambda: push(machine, self.url, delete=delete, yes=delete, jobs=1),
        )

    def pull(self, machine, _):
        delete, settle = self.draws.choice([(False, False), (True, False), (True, True)])
        if self.index.sealed_files:
            options = {"delete": delete, "yes": delete, "overwrite": settle, "jobs": 1}
            self.sync("server", machine, delete, settle, lambda: pull(self.url, machine, **options))

    def run(self, command):
        """Its report, or None if it was killed, once the server had done what was asked."""
        left = [self.draws.randrange(2) if self.draws.random() < 0.3 else 99]

        def dying(request):
            def call(*arguments, **options):
                if left[0] >= 0:
                    request(*arguments, **options)
                left[0] -= 1
                if left[0] < 0:
                    raise Killed

            return call

        with self.patches.context() as patch:
            for name in ("put_file", "delete", "download"):
                patch.setattr(RemoteStore, name, dying(getattr(RemoteStore, name)))
            try:
                return command()
            except Killed:
                self.seen["killed"] += 1
                return None

    def sync(self, source, target, delete, settle, command):
        offered, before = self.read(source), self.read(target)
        report = self.run(command)
        assert self.read(source) == offered
        for image, after in self.read(target).items():
            new, old = self.held[source][image], self.held[target][image]
            is_sound, is_later = offered[image] == new.data, old in new.earlier or old is NOTHING
            if after != before[image]:
                assert (after, is_sound) == (new.data, True), "rot has spread"
                assert after or delete, "a deletion crossed unasked"
                is_new_photo = not old.data and new not in old.earlier
                assert new is old or is_later or is_new_photo or settle, "a version was undone"
                assert new is old or before[image] in (None, *self.trash(target)), "a file was lost"
                self.seen["mended" if new is old else "sent" if after else "deleted"] += 1
                if is_new_photo:
                    new.earlier |= {old, *old.earlier}
                self.held[target][image] = new
                self.unconfirmed |= set() if report or source == "server" else {new}
            elif report and after != new.data and is_sound and (is_later or new is old):
                # Nothing but a deletion waits, and that only until it is asked for and all else is well.
                may_wait = not new.data and (not delete or (target == "server" and report.failed))
                may_doubt = source == "server" and self.unconfirmed & {old, *old.earlier}
                assert may_wait or may_doubt, "a later version stayed behind"
            if report and after != new.data and not report.failed and new is not NOTHING:
                may_differ = not new.data and (target == "server" or old not in new.earlier)
                assert new in old.earlier or may_differ, "status 0 hid a difference"
            self.seen["conflict"] += bool(
                report and report.failed and not is_later and new not in (old, *old.earlier)
            )


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 8))])
def test_nothing_is_lost_or_undone(tmp_path, index, url, archive, rot, monkeypatch, new_machine, seed):
    world = World(tmp_path, index, url, archive.key, rot, monkeypatch, seed)
    weights = {
        world.edit: 5,
        world.delete: 2,
        world.rot: 2,
        world.push: 6,
        world.pull: 5,
        world.empty_trash: 1,
    }
    for action in world.draws.choices(list(weights), list(weights.values()), k=120):
        action(world.draws.choice(world.machines), world.draws.choice(IDS))
    assert seed or set(+world.seen) == {"sent", "deleted", "mended", "killed", "conflict"}
