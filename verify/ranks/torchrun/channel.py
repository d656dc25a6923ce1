"""Connections between torchrun's ranks and the driver. Nothing is unpickled until each side has shown the key."""

import contextlib
import queue
import secrets
import socket
import struct
import threading
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

LOOPBACK = "127.0.0.1"
_HANDSHAKE_SECONDS = 60


class Listener:
    """The driver's end. Each caller is challenged in a thread of its own, so a silent one holds up nobody."""

    def __init__(self, loopback: bool) -> None:
        if loopback:
            self._socket = socket.create_server((LOOPBACK, 0), backlog=1024)
        else:
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            self._socket = socket.create_server(("", 0), family=family, dualstack_ipv6=both, backlog=1024)
        self.host, self.port = self._socket.getsockname()[:2]
        self.key = secrets.token_bytes(32)
        self._admitted: queue.SimpleQueue[tuple[int, Connection]] = queue.SimpleQueue()
        threading.Thread(target=self._accept, daemon=True).start()

    def next(self, timeout: float) -> tuple[int, Connection] | None:
        """A caller's rank and the line to it."""
        try:
            return self._admitted.get(timeout=timeout)
        except queue.Empty:
            return None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes the thread that accepts
        self._socket.close()

    def _accept(self) -> None:
        while self._socket.fileno() != -1:
            with contextlib.suppress(OSError):
                threading.Thread(target=self._admit, args=[self._socket.accept()[0]], daemon=True).start()

    def _admit(self, caller: socket.socket) -> None:
        with caller, contextlib.suppress(AuthenticationError, AssertionError, EOFError, OSError):
            connection = _open(caller)
            deliver_challenge(connection, self.key)
            answer_challenge(connection, self.key)
            rank = int(connection.recv_bytes(16))
            _limit_reads(caller, 0)
            self._admitted.put((rank, connection))


def call(host: str, port: int, key: bytes, rank: int) -> Connection:
    with socket.create_connection((host, port), _HANDSHAKE_SECONDS) as line:
        connection = _open(line)
        answer_challenge(connection, key)
        deliver_challenge(connection, key)
        connection.send_bytes(b"%d" % rank)
        _limit_reads(line, 0)
        return connection


def _open(line: socket.socket) -> Connection:
    line.setblocking(True)
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a machine that loses power closes nothing
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 6)):
        if hasattr(socket, name):
            line.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    _limit_reads(line, _HANDSHAKE_SECONDS)
    return Connection(line.dup().detach())


def _limit_reads(line: socket.socket, seconds: int) -> None:
    """`settimeout` would make the descriptor non-blocking, which a `Connection` cannot use."""
    line.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))
