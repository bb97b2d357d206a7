"""Runs the server: checks what is asked, takes the port, and then loads the index."""

import logging
import resource
import ssl
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fastapi import FastAPI

from evit_jax.errors import EvitError
from evit_jax.jpeg.header import MAX_CIPHER_BYTES
from evit_jax.search import sockets
from evit_jax.search.parts import is_sealed_index
from evit_jax.search.protocol import is_loopback
from evit_jax.search.request_log import RequestLog
from evit_jax.search.server import create_app
from evit_jax.search.tokens import Tokens

logger = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 10
_OPEN_FILES = 8192


def serve(
    index: Path,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    model: str | Path | None = None,
    tokens: Tokens | None = None,
    certificate: Path | None = None,
    certificate_key: Path | None = None,
    max_body: int = MAX_CIPHER_BYTES,
    extend: Callable[[FastAPI], None] | None = None,
    rerank: bool = False,
    log_requests: bool = True,
    change_model: bool = False,
) -> None:
    """Serves the index in the folder `index` until interrupted, making it with `model` if there is none.

    Port 0 takes any free one. `extend` may add routes to the application before it starts.
    With `change_model`, an index that has another model is first moved to `model`.
    """
    if not tokens and not is_loopback(host):
        raise EvitError(
            f"anyone who can reach {host or 'this machine'} could read and delete every image: "
            "give --token-file or set EVIT_TOKEN, or leave --host out to listen on loopback"
        )
    if not 0 < max_body <= MAX_CIPHER_BYTES:
        raise EvitError(f"give a --max-body between 1 and {MAX_CIPHER_BYTES} bytes, the largest cipher file")
    if change_model and model is None:
        raise EvitError("--change-model needs the model to change to: give --model")
    if is_sealed_index(index):
        raise EvitError(f"{index} is a sealed index: serve a new folder, and send it with evit push --index")
    _check_certificate(certificate, certificate_key)
    if not certificate and not is_loopback(host):
        logger.warning("warning: without --tls-cert and --tls-key, tokens cross the network in the clear")

    with sockets.bind(host, port, "--host or --port") as listener:
        # Imported only now, so that the mistakes above are reported before JAX's slow start.
        from evit_jax.search import model_change
        from evit_jax.search.index import Index

        if change_model and Index.exists(index):
            model_change.change_model(index, model)
        _allow_more_files()
        with Index.open(index, model, create=True) as opened:
            app = create_app(opened, tokens, max_body, rerank=rerank)
            if extend:
                extend(app)
            address = f"{'https' if certificate else 'http'}://{f'[{host}]' if ':' in host else host}"
            sockets.run(
                RequestLog(app, tokens or ()) if log_requests else app,
                listener,
                lambda taken: logger.info("serving %d images at %s:%d", len(opened), address, taken),
                ssl_certfile=certificate,
                ssl_keyfile=certificate_key,
                timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
            )


def _allow_more_files() -> None:
    """An upload keeps two files open, so the usual limit of 1,024 would let a few hundred block the rest."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _check_certificate(certificate: Path | None, key: Path | None) -> None:
    if not certificate:
        if key:
            raise EvitError("--tls-key is the key of a certificate: give --tls-cert too")
        return
    for path in filter(None, (certificate, key)):
        path.stat()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError as error:
        raise EvitError(
            f"TLS cannot use {certificate}: give a PEM certificate as --tls-cert, and its own PEM key, "
            "with no passphrase, as --tls-key"
        ) from error
