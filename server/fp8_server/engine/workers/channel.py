"""Messages between the HTTP process and the engine's process, over a socket that never blocks either."""

import pickle
import select
import socket
import struct
from typing import Generic, TypeVar

_LENGTH = struct.Struct("<Q")

Sent = TypeVar("Sent")
Received = TypeVar("Received")


class Channel(Generic[Sent, Received]):
    """What the socket will not take waits in memory, and it is for the sender to bound that."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._inbox = bytearray()
        self._outbox = bytearray()

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, message: Sent) -> bool:
        """Returns whether everything went out. If not, `flush` when the socket is writable."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._outbox += _LENGTH.pack(len(data))
        self._outbox += data
        return self.flush()

    def flush(self) -> bool:
        if self._outbox:
            try:
                del self._outbox[: self._socket.send(self._outbox)]
            except BlockingIOError:
                pass
            except ConnectionError:
                self._outbox.clear()  # `receive` reports it, after the other side's last words.
        return not self._outbox

    def receive(self) -> list[Received]:
        """The messages that have arrived. Raises EOFError once the other side is gone."""
        try:
            data = self._socket.recv(1 << 18)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        messages = []
        inbox = self._inbox
        inbox += data
        while len(inbox) >= _LENGTH.size and len(inbox) >= (end := _LENGTH.size + _LENGTH.unpack_from(inbox)[0]):
            messages.append(pickle.loads(inbox[_LENGTH.size : end]))
            del inbox[:end]
        return messages

    def wait(self) -> list[Received]:
        """Keep sending until at least one message arrives."""
        poller = select.poll()
        while not (messages := self.receive()):
            poller.register(self._socket, select.POLLIN if self.flush() else select.POLLIN | select.POLLOUT)
            poller.poll()
        return messages
