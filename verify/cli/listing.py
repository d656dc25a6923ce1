"""`kernvet list`."""

import inspect

from rich import box
from rich.table import Table

from ...fixtures import Space
from ..checks.catalogue import CHECKS
from ..engine.devices import choose_device
from ..ops.catalogue import OPS
from ..report.terminal import console
from ..spec.discovery import built_in


def print_catalogue() -> None:
    ops = _table("Op", "What it is", "Tensors", "Options", "Model cases (--case)")
    for op in OPS.values():
        ops.add_row(op.name, op.summary, *map(", ".join, (op.positional, op.keywords, op.family.models(Space()))))
    kernels = _table("Built-in kernel", "Op", "Runs here on", "What it is")
    for target in built_in():
        declaration = target.declaration
        needs = declaration.missing_package or " or ".join(declaration.devices or ())
        device = choose_device(declaration, None) or f"no: needs {needs}"
        kernels.add_row(
            target.name, declaration.op.name, device, (inspect.getdoc(target.function) or "").partition("\n")[0]
        )
    checks = _table("Check", "What it makes sure of")
    for check in CHECKS.values():
        checks.add_row(check.name, check.summary)
    console().print(ops, kernels, checks)


def _table(first: str, *titles: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column(first, no_wrap=True)
    for title in titles:
        table.add_column(title, overflow="fold")
    return table
