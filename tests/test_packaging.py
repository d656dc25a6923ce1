"""What `ci/packaging` and `ci/startup.py` would find, found without building or timing anything."""

import subprocess
import sys
from pathlib import Path

import pytest

tomllib = pytest.importorskip("tomllib", reason="Python 3.10 cannot read pyproject.toml")
ROOT = Path(__file__).parent.parent
SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
FILES = [
    file
    for folder in SETUPTOOLS["package-dir"].values()
    for file in (ROOT / folder).rglob("*")
    if file.is_file() and "__pycache__" not in file.parts and not file.name.startswith(".")
]


def folder_of(package):
    return ROOT.joinpath(*package.split(".")[1:])


def test_every_package_is_listed():
    present = {".".join(["kernvet", *file.parent.relative_to(ROOT).parts]) for file in FILES if file.suffix == ".py"}
    assert present == set(SETUPTOOLS["packages"])


def test_every_data_file_is_listed():
    listed = {
        file
        for name, patterns in SETUPTOOLS["package-data"].items()
        for package in (SETUPTOOLS["packages"] if name == "*" else [name])
        for pattern in patterns
        for file in folder_of(package).glob(pattern)
    }
    assert {file for file in FILES if file.suffix != ".py"} == listed


@pytest.mark.parametrize("command", [[], ["check"]])
def test_help_imports_nothing_slow(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "kernvet.verify", *command, "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "Usage: kernvet" in result.stdout and "typer" in imported
    assert not imported & {"torch", "numpy", "hypothesis", "pytest", "jinja2", "openpyxl", "gguf", "safetensors"}
