"""Reads access tokens, for the server and for its clients."""

import logging
import os
import re
from pathlib import Path

from evit_jax.errors import EvitError

logger = logging.getLogger(__name__)

Tokens = dict[str, bool]
"""Each token, and whether it may write."""

VARIABLE = "EVIT_TOKEN"
_ROLES = {"read-only": False, "read-write": True}
_MAX_FILE_BYTES = 1 << 20
_SAFE_LENGTH = 16


def server_tokens(token_file: Path | None) -> Tokens:
    """The tokens of `token_file` and of `EVIT_TOKEN`. Where both name one, the file sets its role."""
    tokens = _from_variable() | (_from_file(token_file) if token_file else {})
    if any(len(token) < _SAFE_LENGTH for token in tokens):
        logger.warning("warning: a token is short enough to guess: make one with `openssl rand -hex 32`")
    return tokens


def client_token(token_file: Path | None) -> str | None:
    """The token of `token_file`, or else of `EVIT_TOKEN`. Of several, the first that may write."""
    tokens = _from_file(token_file) if token_file else _from_variable()
    return max(tokens, key=tokens.__getitem__, default=None)


def _from_variable() -> Tokens:
    line = os.environ.get(VARIABLE, "").strip()
    return dict([_parse(line, VARIABLE)]) if line else {}


def _from_file(path: Path) -> Tokens:
    with path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise EvitError(f"{path} is over 1 MiB, so it is no token file: give a file with one token a line")
    tokens: Tokens = {}
    for number, line in enumerate(data.decode("utf-8-sig", "replace").splitlines(), start=1):
        if line.strip() and not line.lstrip().startswith("#"):
            token, may_write = _parse(line, f"{path}, line {number}")
            if tokens.setdefault(token, may_write) != may_write:
                raise EvitError(f"{path}, line {number}: this token already has the other role; keep one")
    if not tokens:
        raise EvitError(f"{path} holds no token: write one with `openssl rand -hex 32`")
    return tokens


def _parse(line: str, where: str) -> tuple[str, bool]:
    """Messages never quote the line, which is a secret."""
    words = re.split(r"\s+#", line)[0].split()
    roles = [_ROLES[word.lower()] for word in words if word.lower() in _ROLES]
    tokens = [word for word in words if word.lower() not in _ROLES]
    # A role joined to its token by a comma or a colon must not become one read-write token.
    if len(tokens) != 1 or len(roles) > 1 or re.search("read-(only|write)", tokens[0], re.IGNORECASE):
        raise EvitError(f"{where}: write a token, then optionally a space and read-only or read-write")
    if not re.fullmatch("[!-~]+", tokens[0]):
        raise EvitError(f"{where}: a token has only printable ASCII characters; save the file as UTF-8")
    return tokens[0], all(roles)
