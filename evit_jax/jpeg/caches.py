"""Tells the thumbnail caches that a NAS or a viewer leaves among photos, for every command that reads those.

Only names that a program gives to what it can make again belong here. A folder called `thumbnails`, a
recycle bin, a snapshot or Picasa's `.picasaoriginals` may hold someone's only copy.
"""

import re

CACHES = "in thumbnail caches"

_NAMES = (
    # Synology, QNAP, Western Digital, Buffalo and Netatalk
    r"@eaDir|\.@__thumb|\.wdmc|\.webaxs/thumbnail|\.AppleDouble",
    # freedesktop and Android, Shotwell, Geeqie, and xv and the GIMP
    r"\.thumbnails|\.sh_thumbnails|\.cache/thumbnails|\.cache/shotwell/thumbs|\.cache/geeqie/thumbnails",
    r"\.xvpics",
    # Lightroom, Capture One, Bridge and Apple's Photos
    r"[^/]+\.lrdata|CaptureOne/Cache|\.BridgeCacheT?|[^/]+\.photoslibrary/resources/derivatives",
    # Windows, Canon's ZoomBrowser and Paint Shop Pro
    r"(?:eh)?thumbs(?:_vista)?\.db(?::encryptable)?|thumbcache_\w+\.db|ZbThumbnail\.info|pspbrwse\.jbf",
)
_CACHE = re.compile(rf"/(?:{'|'.join(_NAMES)})/", re.IGNORECASE)


def in_cache(path: str) -> bool:
    """Whether a path is a cache or lies in one. It is relative, so a cache that is itself given is read."""
    return _CACHE.search(f"/{path}/") is not None
