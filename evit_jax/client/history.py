"""What a cipher folder remembers of one server."""

from pathlib import Path

from evit_jax.client.reconcile import Past
from evit_jax.client.store import RemoteStore
from evit_jax.search.record import Record


class History:
    """The folder's record of the server, and the version before each, by which a rollback is known.

    Attributes:
        versions: By id, those on which the two last agreed. Change it through `note`.
        exists: Whether the folder had a record of this server when it was opened.
    """

    def __init__(self, folder: Path, server: RemoteStore) -> None:
        self._agreed, self._before = Record(folder, server.name), Record(folder, f"before, in {server.name}")
        self.versions, self.exists = self._agreed.versions, self._agreed.exists
        # Until it was upgraded, a server was known by its address.
        if not self.exists and (old := Record(folder, server.url)).exists:
            self.exists = True
            for image_id, version in old.versions.items():
                self._agreed.note(image_id, version)

    def past(self, image_id: str) -> Past:
        return Past(self.exists, self.versions.get(image_id), self._before.versions.get(image_id))

    def note(self, image_id: str, version: str | None) -> None:
        """None says that the server's file is no longer this folder's concern."""
        if (last := self.versions.get(image_id)) != version:
            self._before.note(image_id, version and last)
            self._agreed.note(image_id, version)

    def save(self) -> None:
        self._agreed.save()
        self._before.save()
