"""The device that a kernel runs on."""

from .. import accelerator
from ..errors import UsageError
from ..settings import DEVICES
from ..spec.declaration import Declaration


def choose_device(declaration: Declaration, asked: str | None) -> str | None:
    """The device asked for, or else the best one here. None if the kernel cannot run on it."""
    if asked and asked != "cpu":
        _require(asked)
    candidates = [] if declaration.missing_package else [asked] if asked else accelerator.present()
    return next(
        (x for x in candidates if declaration.devices is None or accelerator.kind_of(x) in declaration.devices), None
    )


def _require(device: str) -> None:
    kind, _, index = device.partition(":")
    if kind not in DEVICES and not accelerator.count(kind):
        raise UsageError(f"device={device!r} is unknown to torch; this machine has {', '.join(accelerator.present())}")
    if int(index or 0) >= (count := accelerator.count(kind)):
        problem = f"device {device} was asked for, but torch finds {count} {kind.upper()} devices here"
        package = accelerator.module_of(kind) is None and DEVICES.get(kind)
        raise UsageError(f"{problem}. Install {package}, and import it in the kernel's file" if package else problem)


def why_not_here(declaration: Declaration, asked: str | None, why_asked: str = "was asked for") -> str:
    """Why `choose_device` finds no device for a kernel."""
    if package := declaration.missing_package:
        return f"it needs {package}, which is not installed"
    here = f"{asked} {why_asked}" if asked else "this machine has no such device"
    return f"it runs on {' or '.join(declaration.devices or ())}, and {here}"
