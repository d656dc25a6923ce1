"""A top-level `check` hides no kernel, and the rest of a script is not run."""

import sys
import textwrap
import uuid

import pytest

from kernvet.verify import UsageError
from kernvet.verify.spec.discovery import resolve

START = """
from kernvet.verify import check, kernel as declare

def make(factor):
    return declare("swiglu", dtypes=["float32"], backward=False)(lambda x: x * factor)

first = make(1)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(source, start=START):
        file = tmp_path / f"script_{uuid.uuid4().hex}.py"
        file.write_text(start + textwrap.dedent(source))
        return file

    return write


def factors(target):
    return [x.function(1) for x in resolve(str(target))]


@pytest.mark.parametrize(
    ("rest", "found"),
    [
        ("check(first)\n@declare('swiglu')\ndef second(x): return 2", [1, 2]),
        ("print(check(first).verdict)\nsecond = make(2)", [1, 2]),
        ("if True:\n    check(first)\n    second = make(2)", [1, 2]),
        ("check(first)\ncheck(make(2))\ncheck(make(3))", [1, 2, 3]),
        ("for n in (2, 3, 4):\n    one = make(n)\n    check(one)", [1, 4, 2, 3]),
        ("check(first)\nfirst = make(2)", [2, 1]),
        ("report = check(first)\nsecond = make(2)\nassert report.verdict == 'pass'", [1, 2]),
    ],
)
def test_kernels_after_a_check_are_found(script, rest, found):
    assert factors(script(rest)) == found


def test_a_check_in_an_imported_file_hides_nothing(script):
    inner = script("check(first)")
    assert factors(script(f"from {inner.stem} import first, make\nsecond = make(2)", start="")) == [1, 2]


def test_what_follows_the_last_kernel_and_its_check_is_not_run(script, tmp_path):
    file = script("check(first)\nsecond = make(2)\ncheck(second)\nfrom os import mkdir\nmade = mkdir('trained')")
    assert factors(file) == [1, 2] and not (tmp_path / "trained").exists()


@pytest.mark.parametrize("line", ["assert check(first).verdict == 'pass'", "raise SystemExit(check(first).failed)"])
def test_a_script_that_needs_the_report_to_go_on_is_refused(script, line):
    source = f"{line}\nsecond = make(2)"
    with pytest.raises(UsageError, match=r"line 8.*keeps the kernels after it.*__main__"):
        resolve(str(script(source)))
    assert factors(f"{script(source)}:first") == [1]


def test_a_wrong_declaration_after_a_check_is_reported(script):
    with pytest.raises(UsageError, match="unknown op 'swiglue'"):
        resolve(str(script("check(first)\nsecond = declare('swiglue')")))


def test_a_worker_gets_the_kernel_that_a_name_holds_at_that_check(script, monkeypatch):
    file = script("""
        def swiglu(factor):
            def mine(x):
                gate, up = x.chunk(2, -1)
                return gate * gate.sigmoid() * up * factor
            return declare("swiglu", dtypes=["float32"], backward=False, sizes={"hidden": [8]})(mine)

        mine = swiglu(1)
        before = check(mine, cases=1, device="cpu", raises=False)
        mine = swiglu(-1)
        after = check(mine, cases=1, device="cpu", raises=False, exitfirst=True)
    """)
    monkeypatch.syspath_prepend(file.parent)
    module = __import__(file.stem)
    assert (module.before.verdict, module.after.verdict) == ("pass", "fail")
    assert "calling process" not in str(module.before) + str(module.after)
