"""The settings of `evit encrypt`."""

from dataclasses import dataclass

from evit_jax.cipher.codec import check_settings
from evit_jax.errors import EvitError
from evit_jax.jpeg.header import DEFAULT_QUALITY, DEFAULT_SCHEME, SEALED, Header

MAX_VIEWS = 1000


@dataclass(frozen=True)
class Options:
    """How to encrypt.

    Attributes:
        scheme: `shuffled`; `paper`, which shows outlines; or `sealed`, which has no rendition to search.
        quality: The rendition's JPEG quality.
        keep_names: Use the photos' paths as ids, which shows them to the server.
        search_only: Leave the originals out.
        views: How many altered, search-only copies of each photo to add for training.
        overwrite: Replace a cipher file that holds another photo, has other settings or is damaged.
            One that only gets other settings is gone; the others go to the folder's trash.
    """

    scheme: str = None  # type: ignore[assignment]
    quality: int = DEFAULT_QUALITY
    keep_names: bool = False
    search_only: bool = False
    views: int = 0
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.scheme is None:
            object.__setattr__(self, "scheme", DEFAULT_SCHEME if self.search_only or self.views else SEALED)
        check_settings(self.scheme, self.quality, self.search_only)
        if self.scheme == SEALED and self.views:
            raise EvitError("a view shows what a sealed file hides: drop --views, or choose another scheme")
        if not 0 <= self.views <= MAX_VIEWS:
            raise EvitError(f"--views is {self.views}: choose from 0 to {MAX_VIEWS}")

    def wrote(self, header: Header) -> bool:
        """Whether a file has this scheme and, if it has a rendition, this quality."""
        return header.scheme == self.scheme and (header.is_sealed or header.quality == self.quality)
