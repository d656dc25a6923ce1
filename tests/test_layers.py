"""Imports run one way, wherever in a file they stand, and the harness knows ops only as records."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

from kernvet.verify.ops.catalogue import OPS

ROOT = Path(__file__).parent.parent
FOLDERS = ["refs", "fixtures", "verify", "kernels"]
# Lowest first. A module imports only from its own layer and from those before it.
VERIFY = [
    *(
        "stacks",
        "errors",
        "settings",
        "accelerator",
        "spec",
        "numerics",
        "worker",
        "ranks",
        "checks",
        "defined",
        "ops",
        "report",
        "failures",
        "engine",
    ),
    *("declare", "casefiles", "bench", "selftest", "api", "cli", "plugin", "__main__", "__init__"),
]
HARNESS = ["spec", "numerics", "worker", "ranks", "checks", "report", "failures", "engine", "declare", "bench"]
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts): file
    for folder in FOLDERS
    for file in (ROOT / folder).rglob("*.py")
}


def imported_by(module):
    """The project's modules that this one imports, also inside functions and for type checking."""
    package = module.split(".")[:-1]
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            level, source = getattr(node, "level", 0), getattr(node, "module", None)
            parts = [*(source.split(".") if source else ()), *alias.name.split(".")]
            if level or parts[0] == "kernvet":
                parts = [*package[: len(package) - level + 1], *parts] if level else parts[1:]
                names = (".".join(path) for end in (parts, parts[:-1]) for path in (end, [*end, "__init__"]))
                yield next(name for name in names if name in MODULES)


IMPORTS = {module: set(imported_by(module)) for module in MODULES}
EDGES = [(module, target) for module, targets in IMPORTS.items() for target in targets]


def layer(module):
    folder, part = module.split(".")[:2]
    return FOLDERS.index(folder), VERIFY.index(part) if folder == "verify" else 0


def test_imports_follow_the_order_of_the_layers():
    assert ("verify.cli.main", "verify.failures.store") in EDGES  # it stands inside a function
    assert not [(module, target) for module, target in EDGES if layer(target) > layer(module)]


def test_there_is_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(MODULES)


def test_verify_has_few_loose_modules():
    assert len(list((ROOT / "verify").glob("*.py"))) <= 10


def test_no_kernel_shares_code_with_its_reference():
    for module, target in ((module, target) for module, target in EDGES if module.startswith("kernels.")):
        declares = module.startswith(("kernels.declared.", "kernels.planted."))
        assert target.partition(".")[0] in (("kernels", "fixtures", "verify") if declares else ("kernels",)), module


@pytest.mark.parametrize("part", HARNESS)
def test_the_harness_names_no_op_option_or_convention(part):
    built_in = [op for op in OPS.values() if op.reference.__module__.startswith("kernvet.")]
    names = {name for op in built_in for name in (op.name, *op.options, *(x.name for x in op.conventions))}
    names -= {"clamp", "eps", "format", "loss_mask", "offset"}  # also words of torch, files, batches and strides
    # As a string, an attribute or a keyword. Prose may use the words.
    found = set()
    for module in (module for module in MODULES if re.match(rf"verify\.{part}\b", module)):
        for node in ast.walk(ast.parse(MODULES[module].read_text())):
            word = getattr(
                node, {ast.Constant: "value", ast.Attribute: "attr", ast.keyword: "arg"}.get(type(node), ""), None
            )
            found |= {(module, word)} if word in names else set()
    assert not found
