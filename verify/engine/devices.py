"""The device that a kernel runs on."""

import torch

from ..errors import UsageError
from ..spec.declaration import Declaration


def choose_device(declaration: Declaration, asked: str | None) -> str | None:
    """The device asked for, or else the best one here. None if the kernel cannot run on it."""
    present = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    if asked and asked != "cpu" and int(asked.partition(":")[2] or 0) >= torch.cuda.device_count():
        raise UsageError(f"device {asked} was asked for, but torch finds {torch.cuda.device_count()} CUDA devices here")
    candidates = [] if declaration.missing_package else [asked] if asked else present
    return next(
        (x for x in candidates if declaration.devices is None or x.partition(":")[0] in declaration.devices), None
    )


def why_not_here(declaration: Declaration, asked: str | None, why_asked: str = "was asked for") -> str:
    """Why `choose_device` finds no device for a kernel."""
    if package := declaration.missing_package:
        return f"it needs {package}, which is not installed"
    here = f"{asked} {why_asked}" if asked else "this machine has no such device"
    return f"it runs on {' or '.join(declaration.devices or ())}, and {here}"
