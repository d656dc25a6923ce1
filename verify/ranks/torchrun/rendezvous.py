"""How torchrun's ranks find the driver: through torchrun's own store, which carries no pickle of ours."""

import datetime
import ipaddress
import json
import socket
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch.distributed as dist

from ...errors import UsageError
from ..trace.deadlock import name_ranks
from .channel import LOOPBACK, Listener, call
from .launch import Launch

_PATIENCE = 300
_SILENCE = 60  # seconds after which the wait is mentioned


def open_store(launch: Launch, prefix: str, hosts: bool = False) -> dist.Store:
    store = dist.TCPStore(
        launch.host,
        launch.port,
        is_master=hosts and not launch.agent_has_store,
        timeout=datetime.timedelta(seconds=_PATIENCE),
        wait_for_workers=False,
        multi_tenant=True,
    )
    return dist.PrefixStore(f"kernvet/{launch.attempt}/{prefix}", store)


def gather(launch: Launch, store: dist.Store) -> tuple[Listener, dict[int, Connection]]:
    """Rank 0's part. It listens beyond loopback only if another rank reaches torchrun's store over a network."""
    others = range(1, launch.size)
    _await(launch, lambda: [rank for rank in others if not store.check([f"route/{rank}"])])
    listener = Listener(loopback=all(store.get(f"route/{rank}") == b"loopback" for rank in others))
    host = LOOPBACK if listener.host == LOOPBACK else launch.host
    store.set("driver", json.dumps([host, listener.port, listener.key.hex()]))
    lines: dict[int, Connection] = {}

    def absent() -> list[int]:
        while caller := listener.next(timeout=0):
            lines.setdefault(*caller)
        return [rank for rank in others if rank not in lines]

    _await(launch, absent)
    for key in ("driver", *(f"route/{rank}" for rank in others)):
        store.delete_key(key)
    return listener, lines


def find_driver(launch: Launch) -> Callable[[], Connection]:
    """Every other rank's part. Returns a function that opens a new line to the driver."""
    store = open_store(launch, "meeting")
    store.set(f"route/{launch.rank}", "loopback" if launch.one_node or _is_loopback(launch.host) else "network")
    _await(launch, lambda: [] if store.check(["driver"]) else [0])
    host, port, key = json.loads(store.get("driver"))
    return lambda: call(host, port, bytes.fromhex(key), launch.rank)


def _is_loopback(host: str) -> bool:
    addresses = (entry[4][0] for entry in socket.getaddrinfo(host, None))
    return all(ipaddress.ip_address(address).is_loopback for address in addresses)


def _await(launch: Launch, absent: Callable[[], list[int]]) -> None:
    start, mentioned = time.monotonic(), launch.rank != 0
    while ranks := absent():
        waited, names = time.monotonic() - start, name_ranks(ranks, launch.size)
        if waited > _PATIENCE:
            raise UsageError(f"{names} did not join within {_PATIENCE} s; give every torchrun the same command")
        if waited > _SILENCE and not mentioned:
            mentioned = True
            print(f"kernvet: waiting for torchrun's {names}", file=sys.stderr, flush=True)
        time.sleep(0.05)
