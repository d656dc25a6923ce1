"""torch's global settings. A kernel and its caller may change them; inputs and references must not depend on that."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.backends import cuda, cudnn, mkldnn

State = Mapping[str, Any]  # by the setting's name in words


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], Any]


def _attribute(owner: Any, name: str) -> _Setting:
    return _Setting(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))


def _autocast(device: str) -> _Setting:
    def write(state: tuple[bool, torch.dtype]) -> None:
        torch.set_autocast_enabled(device, state[0])
        torch.set_autocast_dtype(device, state[1])

    return _Setting(lambda: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)), write)


def _default_device() -> torch.device | None:
    """Unlike `torch.get_default_device`, this opens no GPU and ignores a `with torch.device(...)`."""
    return getattr(getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None), "device", None)


def _matmul_precision() -> tuple[str | None, str, str]:
    """Reads torch's older setting, and the newer ones for the GPU and the CPU."""
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:  # a newer one has been set to something else
        older = None
    gpu, cpu = [x.fp32_precision.replace("none", "ieee") for x in _MATMULS] or ("ieee", "ieee")
    return older, gpu, cpu


def _set_matmul_precision(state: tuple[str | None, str, str]) -> None:
    torch.set_float32_matmul_precision(state[0] or "highest")
    for backend, precision in zip(_MATMULS, state[1:]):
        backend.fp32_precision = precision


_MATMULS: list[Any] = [cuda.matmul, mkldnn.matmul] if hasattr(mkldnn, "matmul") else []  # since torch 2.9
_SETTINGS = {
    "default dtype": _Setting(torch.get_default_dtype, torch.set_default_dtype),
    "default device": _Setting(_default_device, torch.set_default_device),
    "float32 matmul precision": _Setting(_matmul_precision, _set_matmul_precision),
    "CPU autocast": _autocast("cpu"),
    "CUDA autocast": _autocast("cuda"),
    "flushing of subnormals": _Setting(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    "use of deterministic algorithms": _Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "grad mode": _Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    "anomaly detection": _Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "number of threads": _Setting(torch.get_num_threads, torch.set_num_threads),
    **{f"cudnn.{name}": _attribute(cudnn, name) for name in ("enabled", "benchmark", "deterministic")},
    **{
        name: _attribute(cuda.matmul, name)
        for name in ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")
    },
    **{
        f"enable_{name}_sdp": _Setting(getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp"))
        for name in ("flash", "mem_efficient", "math", "cudnn")
    },
}
# Those that could change an input or a reference, as a new process has them.
STANDARD: State = {
    "default dtype": torch.float32,
    "default device": None,
    "float32 matmul precision": ("highest", "ieee", "ieee"),
    "CPU autocast": (False, torch.bfloat16),
    "CUDA autocast": (False, torch.float16),
    "flushing of subnormals": False,
    "use of deterministic algorithms": 0,
    "grad mode": True,
}


def current() -> State:
    """Reads every setting."""
    return {name: setting.read() for name, setting in _SETTINGS.items()}


def without(state: State, *names: str) -> State:
    """Returns the state without these settings."""
    return {name: value for name, value in state.items() if name not in names}


def apply(state: State) -> None:
    """Sets those settings that have another value now."""
    for name, value in state.items():
        if _SETTINGS[name].read() != value:
            _SETTINGS[name].write(value)


@contextlib.contextmanager
def applied(state: State) -> Iterator[None]:
    """Applies `state`, and afterwards restores every setting."""
    before = current()
    try:
        apply(state)
        yield
    finally:
        apply(before)
