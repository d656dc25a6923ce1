"""Any device that torch can open, through its module: `torch.cuda`, `torch.xpu`, `torch.npu` and so on."""

import functools
from typing import Any

import torch

from .errors import NoDevice

Device = torch.device | str


def kind_of(device: Device) -> str:
    return str(device).partition(":")[0]


def module_of(device: Device) -> Any:
    return getattr(torch, kind_of(device), None)


def count(kind: str) -> int:
    module = module_of(kind)
    return module.device_count() if hasattr(module, "is_available") and module.is_available() else 0


def present() -> list[str]:
    """The kinds of device that this machine has, the CPU last."""
    kinds = ("cuda", torch._C._get_privateuse1_backend_name(), "xpu", "hpu", "mps")
    return [*filter(count, kinds), "cpu"]


def open_device(device: torch.device, slot: int) -> torch.device:
    """Makes a device this process's own: the one named, or else the one whose turn `slot` says it is."""
    if not (devices := count(device.type)):
        raise NoDevice(f"torch finds no {device.type.upper()} device on this rank's machine")
    device = torch.device(device.type, slot % devices if device.index is None else device.index)
    try:
        if hasattr(module := module_of(device), "set_device"):
            module.set_device(device)
        synchronize(device)  # makes the context now, so that no kernel is blamed if that fails
    except RuntimeError as error:
        raise NoDevice(str(error).partition("\n")[0]) from error
    return device


def is_capturing(device: Device) -> bool:
    return bool(getattr(module_of(device), "is_current_stream_capturing", bool)())


def synchronize(device: torch.device) -> None:
    """Waits for the device, unless a graph is being captured."""
    if device.type != "cpu" and not is_capturing(device):
        module_of(device).synchronize(*([] if device.type == "mps" else [device]))


@functools.cache
def reference_device(device: str) -> str:
    """The device itself if it computes in float64, and otherwise the CPU. Some quietly use float32 instead."""
    if kind_of(device) in ("cpu", "cuda"):
        return device
    try:
        x = torch.tensor([[2.0**-40]], dtype=torch.float64).to(device).exp()
        return device if float((x @ x).log().cpu()) > 2.0**-40 else "cpu"
    except (RuntimeError, TypeError):
        return "cpu"
