"""Imports run one way, and nothing that computes attention shares code with its oracle."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "refs/**/*.py": {"refs"},
    "fixtures/**/*.py": {"refs", "fixtures"},
    "verify/**/*.py": {"refs", "fixtures", "verify"},
    "kernels/*.py": {"kernels"},
    "kernels/[!dp]*/*.py": {"kernels"},
    "kernels/declared/*.py": {"fixtures", "verify", "kernels"},
    "kernels/planted/*.py": {"fixtures", "verify", "kernels"},
}


def layers_imported(file):
    package = file.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom | ast.Import):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            for alias in node.names:
                parts = [*(module.split(".") if module else ()), *alias.name.split(".")]
                if level:
                    yield [*package[: len(package) - level + 1], *parts][0]
                elif parts[0] == "kernvet":
                    yield parts[1]


@pytest.mark.parametrize("pattern", MAY_IMPORT)
def test_imports_run_one_way(pattern):
    files = list(ROOT.glob(pattern))
    assert files
    assert not {
        (file.name, layer) for file in files for layer in layers_imported(file) if layer not in MAY_IMPORT[pattern]
    }
