"""Who may call a route: `Depends(can_read)` or `Depends(can_write)`, on any router of `base_app`."""

import hmac
import ipaddress
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

_Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


async def can_read(request: Request, credentials: _Credentials) -> bool:
    """Admits any of the server's tokens, and returns whether this one may also write."""
    tokens = request.app.state.tokens
    if not tokens:
        _refuse_public_names(request)
        return True
    given = credentials.credentials.encode() if credentials else b""
    roles = [may_write for token, may_write in tokens.items() if hmac.compare_digest(token.encode(), given)]
    if not roles:
        cause = "this token is not one of the server's" if given else "this server needs a token"
        cure = "give one with --token-file or EVIT_TOKEN, or send 'Authorization: Bearer TOKEN'"
        raise HTTPException(401, f"{cause}: {cure}", {"WWW-Authenticate": "Bearer"})
    return roles[0]


async def can_write(may_write: Annotated[bool, Depends(can_read)]) -> None:
    """Admits read-write tokens."""
    if not may_write:
        raise HTTPException(403, "this token is read-only: use a read-write one")


def _refuse_public_names(request: Request) -> None:
    """A web page can reach loopback by pointing its own domain there, and then sends that as the host."""
    name = request.headers.get("host", "").rsplit(":", 1)[0].lower().rstrip(".")
    if "." not in name or name.endswith(".localhost"):
        return
    try:
        ipaddress.ip_address(name)
    except ValueError:
        raise HTTPException(
            403, "a server with no token does not answer to a domain name: use 127.0.0.1, or give it a token"
        ) from None
