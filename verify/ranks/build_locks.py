"""The lock files of `torch.utils.cpp_extension`. One that a killed worker leaves would block every later build."""

import contextlib
import json
import os
import tempfile


class BuildLocks:
    """Lists the locks that one worker has taken, in a file without a name that it shares with its fork server."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115

    def watch(self) -> None:
        """In the worker: lists every lock that it takes from now on."""
        from torch.utils.file_baton import FileBaton  # the server imports torch only once it can clean up

        try_acquire = FileBaton.try_acquire

        def listing(baton: FileBaton) -> bool | None:
            if acquired := try_acquire(baton):
                path = os.path.abspath(os.fsdecode(baton.lock_file_path))
                self._file.write(json.dumps([path, _identity(path)]).encode() + b"\n")
            return acquired

        FileBaton.try_acquire = listing  # type: ignore[method-assign, assignment]

    def remove_held(self) -> None:
        """In the server, once the worker has ended. A lock that someone else has taken since is another file."""
        self._file.seek(0)
        for line in self._file.read().splitlines():
            with contextlib.suppress(OSError, ValueError):
                path, identity = json.loads(line)
                if _identity(path) == identity:
                    os.remove(path)

    def close(self) -> None:
        self._file.close()


def _identity(path: str) -> list[int]:
    status = os.stat(path)
    return [status.st_dev, status.st_ino, status.st_ctime_ns]
