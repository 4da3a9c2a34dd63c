"""The limits on a connection, below the level of a request. uvicorn's fast parser has none of its own."""

import asyncio
import fcntl
import re
import sys
import termios

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fp8_server.api.http.errors import invalid
from fp8_server.api.http.exchange import to_json
from fp8_server.api.http.settings import Settings

MAX_HEADER_BYTES = 64 * 1024
_UPGRADE_HEADER = re.compile(rb"\r\nupgrade:", re.IGNORECASE)


def protocol_for(settings: Settings) -> type[asyncio.Protocol]:
    class Connection(HttpToolsProtocol):
        _header_bytes = 0
        _idle_deadline: asyncio.TimerHandle | None = None
        _stall_deadline: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._expect_request()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            for deadline in (self._idle_deadline, self._stall_deadline):
                if deadline:
                    deadline.cancel()

        def data_received(self, data: bytes) -> None:
            if self.cycle is None or self.cycle.response_complete:
                self._expect_request()
                # Java's HttpClient offers HTTP/2 in an Upgrade header, and the parser would then skip the body.
                # The new name has the same length, so no byte can move from one request to another.
                data = _UPGRADE_HEADER.sub(b"\r\nignored:", data, count=1)
            self._header_bytes += len(data)
            super().data_received(data)
            if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
                self._refuse_headers()

        def on_headers_complete(self) -> None:
            self._header_bytes = 0
            if self._idle_deadline:
                self._idle_deadline.cancel()
                self._idle_deadline = None
            super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            self._header_bytes = 0
            super().on_body(body)

        def pause_writing(self) -> None:
            super().pause_writing()
            self._watch_reader()

        def on_response_complete(self) -> None:
            self._watch_reader()  # A reply's tail can be too short to pause writing, and closing would wait for it.
            super().on_response_complete()

        def _watch_reader(self) -> None:
            if self._stall_deadline:
                self._stall_deadline.cancel()
            if self.transport.get_write_buffer_size():
                self._stall_deadline = self.loop.call_later(settings.stall_seconds, self._check_reader, self._unread())

        def _check_reader(self, unread_before: int) -> None:
            """A client that stops reading is treated as one that left, which frees its work and its backlog."""
            if self.transport.get_write_buffer_size() and self._unread() == unread_before:
                self.transport.abort()
            else:
                self._watch_reader()

        def _unread(self) -> int:
            """The kernel's queue counts too: it takes more from us only after a third of it has gone."""
            queued = fcntl.ioctl(self.transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
            return self.transport.get_write_buffer_size() + int.from_bytes(queued, sys.byteorder)

        def _expect_request(self) -> None:
            """uvicorn's own timer starts only after a reply, and any byte stops it."""
            if self._idle_deadline is None:
                self._idle_deadline = self.loop.call_later(settings.idle_seconds, self.transport.close)

        def _refuse_headers(self) -> None:
            body = to_json(invalid(f"the headers are over {MAX_HEADER_BYTES} bytes. Send fewer.").body())
            self.transport.write(
                "HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
                f"content-length: {len(body)}\r\nconnection: close\r\n\r\n{body}".encode()
            )
            self.transport.close()

    return Connection
