"""Where in the user's code an exception, a crash or a hang happened."""

import os
import re
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from traceback import FrameSummary

_DUMPED_FRAME = re.compile(r' +File "(?P<file>.*)", line (?P<line>\d+) in (?P<function>.*)')
_PACKAGES = re.compile("/(?:site|dist)-packages/")


def in_packages(file: str) -> bool:
    """Whether the file lies in a folder of installed packages, of this Python or of one that it builds on."""
    return bool(_PACKAGES.search(file))


@dataclass(frozen=True)
class Frame:
    """One entry of a stack. Only a traceback has the `source`."""

    file: str
    line: int
    function: str
    source: str = ""

    @property
    def standard(self) -> bool:
        """Whether it belongs to Python's own library."""
        in_python = self.file.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen "))
        return in_python and not in_packages(self.file)

    @property
    def installed(self) -> bool:
        """Whether it belongs to Python or to an installed package, rather than to the user."""
        return self.standard or in_packages(self.file)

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
    first, last = [line for line in dump.splitlines() if line.startswith("Fatal")], []
    has_crashed, threads = bool(first), re.split(r"^(?=Thread |Current thread )", dump, flags=re.MULTILINE)
    for thread in sorted(threads, key=lambda x: not (has_crashed and x.startswith("Current"))):
        lines, frames = [x for x in thread.splitlines() if _DUMPED_FRAME.fullmatch(x)], _frames_in(thread)
        is_helper = bool(frames) and frames[-1].standard and frames[-1].function == "_bootstrap"
        if not is_helper or (has_crashed and thread.startswith("Current")):
            first += lines
        elif not all(frame.installed for frame in frames):
            last += lines
    return first + last


def places_in_dump(dump: str, ranks: str = "") -> list[Place]:
    """The place in a stack that `faulthandler` wrote, or none if it has no frames. It can write only text."""
    frames = _frames_in(dump)
    return [Place(_innermost_own(frames), ranks=ranks)] if frames else []


def _frames_in(dump: str) -> list[Frame]:
    found = filter(None, map(_DUMPED_FRAME.fullmatch, dump.splitlines()))
    return [Frame(x["file"], int(x["line"]), x["function"]) for x in found]


def _innermost_own(frames: list[Frame]) -> Frame:
    return next((frame for frame in frames if not frame.installed), frames[0])
