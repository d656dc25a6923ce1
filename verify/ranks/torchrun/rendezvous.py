"""Connects torchrun's ranks to the driver. They learn its address from torchrun's store, which carries no pickles."""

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

_JOIN_SECONDS = 300  # for every rank to join
_NOTICE_SECONDS = 60  # after which rank 0 says which ranks it is waiting for


def open_store(launch: Launch, prefix: str, hosts: bool = False) -> dist.Store:
    """Opens torchrun's store under a prefix. With `hosts`, serves it too, unless torchrun's agent does."""
    store = dist.TCPStore(
        launch.host,
        launch.port,
        is_master=hosts and not launch.agent_has_store,
        timeout=datetime.timedelta(seconds=_JOIN_SECONDS),
        wait_for_workers=False,
        multi_tenant=True,
    )
    return dist.PrefixStore(f"kernvet/{launch.attempt}/{prefix}", store)


def gather(launch: Launch, store: dist.Store) -> tuple[Listener, dict[int, Connection]]:
    """On rank 0: publishes the driver's address and key, and returns its listener and a connection to each other rank.

    It listens beyond loopback only if another rank reaches torchrun's store over a network.
    """
    others = range(1, launch.size)
    _await(launch, lambda: [rank for rank in others if not store.check([f"route/{rank}"])])
    listener = Listener(loopback=all(store.get(f"route/{rank}") == b"loopback" for rank in others))
    host = LOOPBACK if listener.host == LOOPBACK else launch.host
    store.set("driver", json.dumps([host, listener.port, listener.key.hex()]))
    connections: dict[int, Connection] = {}

    def missing() -> list[int]:
        while accepted := listener.next(timeout=0):
            connections.setdefault(*accepted)
        return [rank for rank in others if rank not in connections]

    _await(launch, missing)
    for key in ("driver", *(f"route/{rank}" for rank in others)):
        store.delete_key(key)
    return listener, connections


def find_driver(launch: Launch) -> Callable[[], Connection]:
    """On the other ranks: waits for the driver's address, and returns a function that opens a connection to it."""
    store = open_store(launch, "meeting")
    store.set(f"route/{launch.rank}", "loopback" if launch.one_node or _is_loopback(launch.host) else "network")
    _await(launch, lambda: [] if store.check(["driver"]) else [0])
    host, port, key = json.loads(store.get("driver"))
    return lambda: call(host, port, bytes.fromhex(key), launch.rank)


def _is_loopback(host: str) -> bool:
    addresses = (entry[4][0] for entry in socket.getaddrinfo(host, None))
    return all(ipaddress.ip_address(address).is_loopback for address in addresses)


def _await(launch: Launch, missing: Callable[[], list[int]]) -> None:
    """Polls until `missing` returns no rank. Raises `UsageError` if that takes too long."""
    start, announced = time.monotonic(), launch.rank != 0
    while ranks := missing():
        waited, names = time.monotonic() - start, name_ranks(ranks, launch.size)
        if waited > _JOIN_SECONDS:
            raise UsageError(f"{names} did not join within {_JOIN_SECONDS} s; give every torchrun the same command")
        if waited > _NOTICE_SECONDS and not announced:
            announced = True
            print(f"kernvet: waiting for torchrun's {names}", file=sys.stderr, flush=True)
        time.sleep(0.05)
