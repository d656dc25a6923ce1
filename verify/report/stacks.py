"""Picking the user's own frame out of a stack that Python's `traceback` or `faulthandler` printed."""

import itertools
import os
import re
import sysconfig
from dataclasses import dataclass

# `traceback` puts a comma before "in" and the source on the next line, and lists the innermost frame last.
# `faulthandler` has neither, and lists it first.
_FRAME = re.compile(r' +File "(?P<file>.*)", line (?P<line>\d+)(?P<comma>,?) in (?P<function>.*)')
_PACKAGES = re.compile("/(?:site|dist)-packages/")


@dataclass(frozen=True)
class Frame:
    """One entry of a stack. Only a traceback has the `source`."""

    file: str
    line: int
    function: str
    source: str = ""

    @property
    def installed(self) -> bool:
        """Whether it belongs to Python or to an installed package, rather than to the user."""
        in_python = self.file.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen "))
        return in_python or bool(_PACKAGES.search(self.file))

    def __str__(self) -> str:
        """Names the file from its package on if it is installed, and otherwise from the working directory."""
        file = _PACKAGES.split(self.file)[-1].removeprefix(os.getcwd() + os.sep)
        return f"{file}:{self.line} in {self.function}"


@dataclass(frozen=True)
class Place:
    """Where an exception, a crash or a hang happened."""

    frame: Frame  # the innermost of the user's, or the innermost of all if none is theirs
    raised_in: Frame | None = None  # the innermost of all, if an exception came from further in
    heading: str = ""  # of its stack, if the text has one for each group of ranks


def places(stack: str) -> list[Place]:
    """Returns one place for each stack in the text, and none if it has no frames."""
    lines = stack.splitlines()
    first = next(filter(None, map(_FRAME.fullmatch, lines)), None)
    if first is None:
        return []
    return _in_traceback(lines) if first["comma"] else _in_dumps(lines)


def _in_traceback(lines: list[str]) -> list[Place]:
    """Reads the frames up to the exception's message, which may quote another traceback."""
    frames: list[Frame] = []
    indented = itertools.takewhile(_is_indented, itertools.dropwhile(lambda x: not _FRAME.fullmatch(x), lines))
    for line, following in itertools.pairwise([*indented, ""]):
        if found := _FRAME.fullmatch(line):
            frames.insert(0, _frame(found, following.strip() if following.startswith("    ") else ""))
    own = _innermost_own(frames)
    return [Place(own, None if own is frames[0] else frames[0])]


def _in_dumps(lines: list[str]) -> list[Place]:
    """Reads each run of frames as one stack, under the heading that comes before it."""
    found, heading = [], ""
    for indented, group in itertools.groupby(lines, _is_indented):
        if not indented:
            *_, last = group
            heading = last.removesuffix(":") if last.endswith(":") else ""
        elif frames := [_frame(match) for match in map(_FRAME.fullmatch, group) if match]:
            found.append(Place(_innermost_own(frames), heading=heading))
    return found


def _is_indented(line: str) -> bool:
    return line.startswith(" ")


def _frame(found: re.Match[str], source: str = "") -> Frame:
    return Frame(found["file"], int(found["line"]), found["function"], source)


def _innermost_own(frames: list[Frame]) -> Frame:
    return next((frame for frame in frames if not frame.installed), frames[0])
