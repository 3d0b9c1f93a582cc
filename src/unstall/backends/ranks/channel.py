"""Messages between the user's process and a worker, over a pair of sockets that only those two hold."""

import pickle
import socket
import threading
from typing import Any


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._sending = threading.Lock()

    def send(self, *message: Any) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._sending:
            self.socket.sendall(len(body).to_bytes(8, "little") + body)

    def receive(self) -> tuple[Any, ...]:
        return pickle.loads(self._read(int.from_bytes(self._read(8), "little")))

    def _read(self, size: int) -> bytearray:
        content = bytearray(size)
        left = memoryview(content)
        while left:
            if not (count := self.socket.recv_into(left)):
                raise ConnectionResetError
            left = left[count:]
        return content
