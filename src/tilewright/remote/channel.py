"""The client's end of one gRPC stream."""

import os
import queue
from contextlib import suppress

from tilewright.remote import tokens, wire
from tilewright.remote.server import KEEPALIVE, import_grpc, read_file

_MOST_WAITING_FRAMES = 4


class GrpcLink:
    """Only loopback is ever reached without TLS."""

    def __init__(
        self, host: str, port: int, token: str | None, authority: str | os.PathLike[str] | None
    ) -> None:
        grpc, address, is_local = (
            import_grpc(),
            tokens.address_of(host, port),
            tokens.loopback(host),
        )
        token = token or tokens.local_token(host, port) or os.environ.get(tokens.VARIABLE)
        metadata = [("version", str(wire.VERSION))]
        metadata += [("authorization", f"Bearer {tokens.checked(token)}")] if token else []
        # A shared connection would remember an earlier failure, and wait before it tries again.
        options = [
            *KEEPALIVE,
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", int(not is_local)),
        ]
        if authority or not is_local:
            credentials = grpc.ssl_channel_credentials(read_file(authority) if authority else None)
            options += [("grpc.default_authority", host)] * (host == "localhost")  # type: ignore[list-item]
            self._channel = grpc.secure_channel(address, credentials, options)
        else:
            self._channel = grpc.insecure_channel(address, options)
        self._outgoing: queue.Queue[bytes | None] = queue.Queue(_MOST_WAITING_FRAMES)
        start = self._channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")
        self._call = start(iter(self._outgoing.get, None), metadata=metadata)
        self._failure = grpc.RpcError

    def send(self, frame: bytes) -> None:
        while not self._call.done():
            with suppress(queue.Full):
                return self._outgoing.put(frame, timeout=0.1)
        raise EOFError

    def receive(self) -> bytes:
        try:
            return next(self._call)  # type: ignore[no-any-return]
        except (StopIteration, self._failure):
            raise EOFError from None

    def cause_of_death(self) -> str:
        reason = self._call.details() or "it ended the connection"
        if self._call.code().name == "UNAUTHENTICATED":
            return f"{reason}; pass `token`, or set {tokens.VARIABLE}"
        return (
            f"it cannot be reached ({reason})"
            if self._call.code().name == "UNAVAILABLE"
            else reason
        )

    def close(self) -> None:
        self._call.cancel()
        with suppress(queue.Full):
            self._outgoing.put_nowait(None)
        self._channel.close()
