"""The command that makes this machine a remote device."""

import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from tilewright.remote import server, tokens


def serve(
    host: Annotated[
        str, typer.Option(help="Any but loopback needs TLS and a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free one.")] = server.PORT,
    token_file: Annotated[Path | None, typer.Option(help=f"Default: ${tokens.VARIABLE}.")] = None,
    tls_certificate: Annotated[Path | None, typer.Option(help="A PEM file.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="A PEM file.")] = None,
    max_upload_mb: Annotated[
        int, typer.Option(min=1, help="For each connection.")
    ] = server.MOST_UPLOAD_MEGABYTES,
) -> None:
    """Run models for clients. Whoever has the token can run any code as this user."""
    token = os.environ.get(tokens.VARIABLE) or None
    if token_file:
        token = server.read_file(token_file).decode("utf-8-sig", errors="replace")
    certificate, key = (str(path) if path else None for path in (tls_certificate, tls_key))
    settings = server.Settings(host, port, 0, token, certificate, key, max_upload_mb)
    server.exit_on_termination()
    server.serve(
        settings,
        lambda port: print(f"Serving on {tokens.address_of(host, port)}", flush=True),
        signal.pause,
    )
