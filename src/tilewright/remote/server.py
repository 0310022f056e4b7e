"""The gRPC server. It checks a connection's token, and then only passes frames to its worker."""

import hmac
import importlib
import json
import os
import secrets
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from tilewright.errors import Error
from tilewright.remote import tokens, wire
from tilewright.remote.process import Worker, python_running

PORT, MOST_UPLOAD_MEGABYTES, MOST_CONNECTIONS = 9091, 4096, 32
# Each side finds out within half a minute that the other has vanished.
KEEPALIVE = (
    ("grpc.keepalive_time_ms", 15_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)


def import_grpc() -> Any:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        return importlib.import_module("grpc")
    except ImportError:
        raise Error('remote devices need gRPC; install the extra "tilewright[remote]"') from None


def read_file(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise Error(f"{path}: cannot read the file: {error.strerror}") from None


@dataclass(frozen=True)
class Settings:
    """It takes the first free port before `port_end`. `certificate` and `key` are PEM files."""

    host: str = "127.0.0.1"
    port: int = PORT
    port_end: int = 0
    token: str | None = None
    certificate: str | None = None
    key: str | None = None
    most_upload_megabytes: int = MOST_UPLOAD_MEGABYTES

    def __post_init__(self) -> None:
        if not isinstance(self.port, int) or not 0 <= self.port < 1 << 16:
            raise Error(f"a port is a number below 65536, not {self.port!r}")
        if bool(self.certificate) != bool(self.key):
            raise Error("TLS needs both a certificate and its key")
        if not tokens.loopback(self.host) and not (self.certificate and self.token):
            raise Error(
                f"the server runs uploaded code, so to listen on {self.host!r} it needs a TLS"
                " certificate, its key, and a token; 127.0.0.1 needs none of them"
            )
        if self.token is not None:
            tokens.checked(self.token)


class _Service:
    def __init__(self, settings: Settings) -> None:
        # The token on disk is never the user's own, so one that a crash leaves there opens nothing.
        self.local_token = secrets.token_urlsafe(32)
        self._tokens = [
            self.local_token,
            *([tokens.checked(settings.token)] if settings.token else []),
        ]
        self._most_bytes = settings.most_upload_megabytes << 20
        self._room = threading.BoundedSemaphore(MOST_CONNECTIONS)

    def session(self, frames: Iterator[bytes], context: Any) -> Iterator[bytes]:
        codes, given = import_grpc().StatusCode, dict(context.invocation_metadata())
        offered = str(given.get("authorization", "")).removeprefix("Bearer ").encode()
        if not any([hmac.compare_digest(offered, token.encode()) for token in self._tokens]):  # noqa: C419
            context.abort(
                codes.UNAUTHENTICATED, "the token is wrong" if offered else "it needs a token"
            )
        if given.get("version") != str(wire.VERSION):
            context.abort(codes.FAILED_PRECONDITION, "it runs another release of Tilewright")
        if not self._room.acquire(blocking=False):
            context.abort(
                codes.RESOURCE_EXHAUSTED, f"it already has {MOST_CONNECTIONS} connections"
            )
        try:
            worker = Worker(self._most_bytes)
            try:
                threading.Thread(target=_forward, args=[frames, worker], daemon=True).start()
                with suppress(EOFError):
                    while True:
                        yield worker.receive()
                context.abort(codes.ABORTED, f"its worker {worker.cause_of_death()}")
            finally:
                worker.close()
        finally:
            self._room.release()


def _forward(frames: Iterator[bytes], worker: Worker) -> None:
    try:
        for frame in frames:
            worker.send(frame)
    except EOFError:
        return
    except import_grpc().RpcError:
        pass
    worker.close()


def serve(settings: Settings, on_ready: Callable[[int], None], wait: Callable[[], object]) -> None:
    """Tells `on_ready` the port, and serves until `wait` returns."""
    grpc, service = import_grpc(), _Service(settings)
    methods = {wire.METHOD: grpc.stream_stream_rpc_method_handler(service.session)}
    threads = ThreadPoolExecutor(2 * MOST_CONNECTIONS)
    options = [
        *KEEPALIVE,
        ("grpc.so_reuseport", 0),
        ("grpc.max_receive_message_length", wire.MOST_FRAME_BYTES),
    ]
    server = grpc.server(
        threads, [grpc.method_handlers_generic_handler(wire.SERVICE, methods)], options=options
    )
    port = _listen(server, settings)
    # A server that listens everywhere is also reached by way of loopback.
    local = tokens.loopback(settings.host) or {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(
        settings.host
    )
    path = local and tokens.token_path(local, port)
    try:
        if path:
            tokens.write_token(path, service.local_token)
        server.start()
        on_ready(port)
        wait()
    finally:
        if path:
            with suppress(OSError):
                path.unlink()
        server.stop(None).wait()
        threads.shutdown()


def _listen(server: Any, settings: Settings) -> int:
    pair = (
        settings.certificate
        and settings.key
        and (read_file(settings.key), read_file(settings.certificate))
    )
    credentials = pair and import_grpc().ssl_server_credentials([pair])
    for port in range(settings.port, max(settings.port_end, settings.port + 1)):
        address = tokens.address_of(settings.host, port)
        with suppress(RuntimeError):
            return int(
                server.add_secure_port(address, credentials)
                if pair
                else server.add_insecure_port(address)
            )
    causes = "the port is in use, or the address is not this machine's"
    causes += ", or the certificate does not fit its key" * bool(pair)
    raise Error(f"cannot listen on {address}: {causes}")


class Server:
    """TVM's `rpc.Server`: a server in another process, which ends with this object or process."""

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = PORT,
        port_end: int = 9199,
        key: str = "",
        *,
        token: str | None = None,
        tls_certificate: str | os.PathLike[str] | None = None,
        tls_key: str | os.PathLike[str] | None = None,
        max_upload_mb: int = MOST_UPLOAD_MEGABYTES,
        silent: bool = False,
    ) -> None:
        """`key` is a name for TVM's tracker, and has no effect."""
        import_grpc()
        files = [path and os.fspath(path) for path in (tls_certificate, tls_key)]
        token = token or os.environ.get(tokens.VARIABLE) or None
        settings = Settings(
            host, port, port and port_end, token, files[0] or None, files[1] or None, max_upload_mb
        )
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(python_running(__name__), start_new_session=True, **pipes)
        assert self.process.stdin is not None and self.process.stdout is not None
        self.terminate = weakref.finalize(self, _stop, self.process, os.getpid())
        print(json.dumps(asdict(settings)), file=self.process.stdin, flush=True)
        reply = json.loads(self.process.stdout.readline() or '"the server could not start"')
        if isinstance(reply, str):
            self.terminate()
            raise Error(reply)
        self.host, self.port = host, int(reply)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.terminate()


def _stop(process: subprocess.Popen[str], owner: int) -> None:
    if os.getpid() == owner:
        process.terminate()
        process.communicate()


def exit_on_termination() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())


if __name__ == "__main__":
    exit_on_termination()
    try:
        serve(Settings(**json.loads(input())), lambda port: print(port, flush=True), sys.stdin.read)
    except Error as error:
        print(json.dumps(str(error)), flush=True)
