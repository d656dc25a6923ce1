"""Where in the user's code an exception, a crash or a hang happened."""

import os
import re
import signal
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from traceback import FrameSummary

STACK_SIGNAL = signal.SIGURG  # asks a worker for its stack; LLVM takes over SIGUSR1 and SIGUSR2 once Triton compiles

_DUMPED_FRAME = re.compile(r' +File "(?P<file>.*)", line (?P<line>\d+) in (?P<function>.*)')
_PACKAGES = re.compile("/(?:site|dist)-packages/")
_LIBRARIES = ("torch", "triton", "tilelang")  # also where they run from a checkout


def in_packages(file: str) -> bool:
    """Whether the file lies in a folder of installed packages, of this Python or of one that it builds on."""
    return bool(_PACKAGES.search(file))


def is_standard(file: str) -> bool:
    """Whether the file belongs to Python's own library."""
    return file.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen ")) and not in_packages(file)


def is_installed(file: str) -> bool:
    """Whether the file belongs to Python or to a library, rather than to the user."""
    folders = (folder for name in _LIBRARIES for folder in getattr(sys.modules.get(name), "__path__", ()))
    return is_standard(file) or in_packages(file) or any(file.startswith(folder + os.sep) for folder in folders)


@dataclass(frozen=True)
class Frame:
    """One entry of a stack. Only a traceback has the `source`."""

    file: str
    line: int
    function: str
    source: str = ""

    def __str__(self) -> str:
        """Names the file from its package on if it is installed, and otherwise from the working directory."""
        file = _PACKAGES.split(self.file)[-1].removeprefix(os.getcwd() + os.sep)
        return f"{file}:{self.line} in {self.function}"


@dataclass(frozen=True)
class Place:
    """Where an exception, a crash or a hang happened."""

    frame: Frame  # the innermost of the user's, or the innermost of all if none is theirs
    raised_in: Frame | None = None  # the innermost of all, if an exception came from further in
    ranks: str = ""  # that were there, in words, if they were in several places


def places_of_exception(traceback: Sequence[FrameSummary]) -> list[Place]:
    """The place of an exception, or none if its traceback has no frames."""
    frames = [Frame(x.filename, x.lineno or 0, x.name, x.line or "") for x in reversed(traceback)]
    if not frames:
        return []
    own = _innermost_own(frames)
    return [Place(own, None if own is frames[0] else frames[0])]


def kernels_frames(dump: str) -> list[str]:
    """The lines of `faulthandler`'s dump that concern the kernel, innermost frame first.

    It writes the newest thread first. One that `threading` started comes last here, or is left out if it runs none of
    the user's code, as a library's idle pool does. The thread that crashed stays first.
    """
    fatal = [line for line in dump.splitlines() if line.startswith("Fatal")]
    first: list[str] = []
    last: list[str] = []
    for thread in re.split(r"^(?=Thread |Current thread )", dump, flags=re.MULTILINE):
        frames = list(filter(None, map(_DUMPED_FRAME.fullmatch, thread.splitlines())))
        lines = [frame[0] for frame in frames]
        if fatal and thread.startswith("Current"):
            first[:0] = lines
        elif not (frames and is_standard(frames[-1]["file"]) and frames[-1]["function"] == "_bootstrap"):
            first += lines
        elif not all(is_installed(frame["file"]) for frame in frames):
            last += lines
    return fatal + first + last


def places_in_dump(dump: str, ranks: str = "") -> list[Place]:
    """The place in a stack that `faulthandler` wrote, or none if it has no frames. It can write only text."""
    found = filter(None, map(_DUMPED_FRAME.fullmatch, dump.splitlines()))
    frames = [Frame(x["file"], int(x["line"]), x["function"]) for x in found]
    return [Place(_innermost_own(frames), ranks=ranks)] if frames else []


def _innermost_own(frames: list[Frame]) -> Frame:
    return next((frame for frame in frames if not is_installed(frame.file)), frames[0])
