"""Tokens. A client on the server's machine finds one in a file that only their user can read."""

import ipaddress
import os
import stat
from contextlib import suppress
from pathlib import Path

import platformdirs

from tilewright.errors import Error

VARIABLE = "TILEWRIGHT_TOKEN"
_LEAST_CHARACTERS = 16


def loopback(host: str) -> str | None:
    """The host as a number, if it is one by which a machine reaches only itself."""
    with suppress(ValueError):
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host.strip("[]"))
        return str(address) if address.is_loopback else None
    return None


def address_of(host: str, port: int) -> str:
    host = loopback(host) or host.strip("[]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def checked(token: str) -> str:
    token = token.strip()
    if len(token) < _LEAST_CHARACTERS or not (token.isascii() and token.isprintable()):
        raise Error(f"a token must be at least {_LEAST_CHARACTERS} printable ASCII characters")
    return token


def token_path(host: str, port: int) -> Path:
    """By address, so that a token never goes to whoever else may listen on that port."""
    return Path(
        platformdirs.user_state_dir("tilewright"), "servers", f"{address_of(host, port)}.token"
    )


def write_token(path: Path, token: str) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(token)
    except OSError as error:
        raise Error(f"{path}: cannot write the server's token: {error.strerror}") from None


def local_token(host: str, port: int) -> str | None:
    with suppress(OSError, ValueError), token_path(host, port).open() as file:
        status = os.fstat(file.fileno())
        if (
            loopback(host)
            and status.st_uid == os.getuid()
            and not stat.S_IMODE(status.st_mode) & 0o077
        ):
            return file.read()
    return None
