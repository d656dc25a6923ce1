"""Reads torchrun's environment variables. The pytest plugin does so in every run, so this module imports no torch."""

import os
from typing import NamedTuple

_OWNER = "KERNVET_TORCHRUN_PID"  # the programs that a rank starts inherit torchrun's variables, but are not ranks
_VARIABLES = (
    "TORCHELASTIC_RUN_ID",
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
)


class Launch(NamedTuple):
    """What torchrun's variables say about this rank."""

    rank: int
    size: int
    local_rank: int
    one_node: bool
    host: str  # of torchrun's store, on rank 0's node
    port: int
    agent_has_store: bool
    attempt: str  # torchrun may restart its ranks, and keep its store

    @classmethod
    def read(cls) -> "Launch":
        rank, size, local_rank, local_size, host, port = (os.environ[name] for name in _VARIABLES[1:])
        agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return cls(int(rank), int(size), int(local_rank), local_size == size, host, int(port), agent, attempt)

    def claim(self) -> None:
        """Marks this process as the rank, so that `launched` returns None in the processes that it starts."""
        os.environ[_OWNER] = str(os.getpid())


def launched() -> Launch | None:
    """Returns this process's `Launch`, or None unless it is one of torchrun's ranks."""
    ours = os.environ.get(_OWNER, str(os.getpid())) == str(os.getpid())
    return Launch.read() if ours and all(name in os.environ for name in _VARIABLES) else None
