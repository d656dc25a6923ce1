"""Connections between torchrun's ranks and the driver. Nothing is unpickled until both ends prove they hold the key."""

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
    """Accepts connections for the driver. Each is authenticated in its own thread, so a silent one blocks no other."""

    def __init__(self, loopback: bool) -> None:
        if loopback:
            self._socket = socket.create_server((LOOPBACK, 0), backlog=1024)
        else:
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            self._socket = socket.create_server(("", 0), family=family, dualstack_ipv6=both, backlog=1024)
        self.host, self.port = self._socket.getsockname()[:2]
        self.key = secrets.token_bytes(32)
        self._authenticated: queue.SimpleQueue[tuple[int, Connection]] = queue.SimpleQueue()
        threading.Thread(target=self._accept, daemon=True).start()

    def next(self, timeout: float) -> tuple[int, Connection] | None:
        """Returns the next authenticated connection with its rank, or None after `timeout` seconds."""
        try:
            return self._authenticated.get(timeout=timeout)
        except queue.Empty:
            return None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes the thread that accepts
        self._socket.close()

    def _accept(self) -> None:
        while self._socket.fileno() != -1:
            with contextlib.suppress(OSError):
                threading.Thread(target=self._authenticate, args=[self._socket.accept()[0]], daemon=True).start()

    def _authenticate(self, sock: socket.socket) -> None:
        with sock, contextlib.suppress(AuthenticationError, AssertionError, EOFError, OSError):
            connection = _open(sock)
            deliver_challenge(connection, self.key)
            answer_challenge(connection, self.key)
            rank = int(connection.recv_bytes(16))
            _set_read_timeout(sock, 0)
            self._authenticated.put((rank, connection))


def call(host: str, port: int, key: bytes, rank: int) -> Connection:
    """Connects to the driver's `Listener`, authenticates both ways, and sends this process's rank."""
    with socket.create_connection((host, port), _HANDSHAKE_SECONDS) as sock:
        connection = _open(sock)
        answer_challenge(connection, key)
        deliver_challenge(connection, key)
        connection.send_bytes(b"%d" % rank)
        _set_read_timeout(sock, 0)
        return connection


def _open(sock: socket.socket) -> Connection:
    """Wraps a socket in a `Connection`, with keep-alive on and a read timeout for the handshake."""
    sock.setblocking(True)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a machine that loses power closes nothing
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 6)):
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    _set_read_timeout(sock, _HANDSHAKE_SECONDS)
    return Connection(sock.dup().detach())


def _set_read_timeout(sock: socket.socket, seconds: int) -> None:
    """Sets a timeout on reads; 0 means none. `settimeout` would make the socket non-blocking and break `Connection`."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))
