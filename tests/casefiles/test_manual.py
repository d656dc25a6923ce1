"""The commands of docs/case-files.md work, in their order."""

import re
import shlex
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "case-files.md").read_text()


def test_the_manuals_commands_pass(kernvet):
    commands = 0
    for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL):
        if language == "csv":
            Path("cases.csv").write_text(block)
        elif language == "python":
            exec(block, {})
        for line in block.splitlines() if language == "sh" else ():
            ran, commands = kernvet(*shlex.split(line)[1:]), commands + 1
            assert ran.status == 0 and "skipped" not in ran.text, f"{line}\n{ran.text}"
    assert commands >= 8
