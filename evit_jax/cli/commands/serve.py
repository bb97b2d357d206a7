"""Serve an index over HTTP: store cipher files and answer encrypted queries.

It never sees a key. On loopback it needs no token, but then erases nothing;
anywhere else it needs --token-file or EVIT_TOKEN.
"""

import argparse
from functools import partial
from pathlib import Path

from evit_jax.errors import EvitError, require_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("index", type=Path, metavar="INDEX", help="the index's folder, made if there is none")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free port (default: 8000)")
    parser.add_argument("--model", metavar="DIR", help="for a new index (default: the packaged model)")
    parser.add_argument(
        "--change-model", action="store_true", help="first move an index that has another model to --model"
    )
    parser.add_argument("--quiet", action="store_true", help="do not log requests")
    parser.add_argument(
        "--token-file",
        type=Path,
        metavar="FILE",
        help="one token a line, each optionally followed by read-only or read-write (the default)",
    )
    parser.add_argument("--tls-cert", type=Path, metavar="PEM", help="serve HTTPS with this certificate")
    parser.add_argument("--tls-key", type=Path, metavar="PEM", help="the certificate's private key")
    parser.add_argument(
        "--max-body", type=int, metavar="BYTES", help="the largest request (default: the largest cipher file)"
    )
    parser.add_argument("--rerank", action="store_true", help="re-rank every search that does not opt out")
    parser.add_argument("--shield", type=Path, metavar="GALLERY", help="also host this shielded gallery")
    parser.add_argument("--shield-public", type=Path, metavar="FILE", help="the gallery's public keys")


def run(args: argparse.Namespace) -> None:
    require_extra("server", "fastapi", "uvicorn")
    if bool(args.shield) != bool(args.shield_public):
        raise EvitError("a shielded gallery needs both --shield GALLERY and --shield-public FILE")
    extend = None
    if args.shield:
        require_extra("shield", "tenseal")
        from evit_jax.shield.routes import mount

        extend = partial(mount, gallery=args.shield, public=args.shield_public)

    from evit_jax.jpeg.header import MAX_CIPHER_BYTES
    from evit_jax.search.protocol import server_tokens
    from evit_jax.search.server import serve

    serve(
        args.index,
        args.host,
        args.port,
        model=args.model,
        tokens=server_tokens(args.token_file),
        certificate=args.tls_cert,
        certificate_key=args.tls_key,
        max_body=MAX_CIPHER_BYTES if args.max_body is None else args.max_body,
        extend=extend,
        rerank=args.rerank,
        log_requests=not args.quiet,
        change_model=args.change_model,
    )
