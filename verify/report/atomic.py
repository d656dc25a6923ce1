"""Writing files atomically, and finding out beforehand whether that will work."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from ..errors import UsageError


def ensure_writable(path: str | os.PathLike[str]) -> None:
    """Raises `UsageError` unless `path` can be written. Call it before a run, so that a typo loses no results."""
    file = Path(path)
    try:
        if file.is_dir():
            raise IsADirectoryError(21, "it is a folder")
        if file.suffix == ".py":
            raise UsageError(f"refusing to write a report over {file}; give the report's own path, such as report.json")
        if not file.exists() or file.is_file():
            file.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=file.parent).close()
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}") from error


def write_json(path: str | os.PathLike[str], data: Any) -> None:
    """Writes `data` as JSON, atomically."""
    write_text(path, json_text(data))


def json_text(data: Any) -> str:
    """Returns `data` as indented JSON, with non-ASCII text left readable."""
    return json.dumps(data, indent=1, ensure_ascii=False) + "\n"


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Writes a temporary file and renames it, so that no reader sees half a file, even with two writers."""
    file = Path(path)
    if file.is_symlink() or (file.exists() and not file.is_file()):  # such as /dev/stdout
        file.write_text(text, encoding="utf-8", errors="backslashreplace")
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
