import subprocess
import sys

KERNELS = """
    import pytest

    @kernel("attention", skip={"history": "no caches here"}, **SMALL)
    def right(q, k, v):
        return attend(q, k, v)

    @pytest.mark.kernvet(exitfirst=True)
    @kernel("attention", **SMALL)
    def test_wrong(q, k, v):
        return -attend(q, k, v)

    @kernel("attention", devices=["cuda"])
    def elsewhere(q, k, v): ...

    @kernel("attention", **SMALL)
    def unwilling(q, k, v):
        raise Unsupported("never")
"""


def test_kernels_in_a_test_file_are_tests_under_xdist(pytester, kernel_file, tmp_path):
    file = tmp_path / kernel_file(KERNELS, "test_mine.py")
    result = pytester.runpytest_subprocess(file, "-n", "2", "-rs", "--kernvet-cases=2", "--kernvet-device=cpu")
    result.assert_outcomes(passed=1, failed=2, skipped=1)
    for text in ("out has the wrong sign", "kernvet replay", "refused every case", "it runs on cuda", "no caches here"):
        assert text in result.stdout.str()
    assert "Cases per check" not in result.stdout.str()


def test_pytests_own_verbose_flag_shows_the_rest(pytester, kernel_file, tmp_path):
    file = tmp_path / kernel_file(KERNELS, "test_mine.py")
    result = pytester.runpytest_subprocess(file, "-v", "-k", "right or wrong", "--kernvet-cases=1")
    result.stdout.fnmatch_lines(["test_wrong: fail (*", "Cases per check: *", "right: pass (*", "Cases per check: *"])


def test_fixtures_reach_a_kernel_and_parameters_are_refused(pytester, kernel_file, tmp_path):
    source = """
        import pytest

        SIGNS = {"own": 1, "automatic": -1}
        TINY = dict(dtypes=["float32"], backward=False, sizes={"tokens": [5], "hidden": [8]})

        def swiglu(x, factor=1):
            gate, up = x.chunk(2, -1)
            return gate * gate.sigmoid() * up * SIGNS["own"] * SIGNS["automatic"] * factor

        @pytest.fixture(autouse=True)
        def mend(monkeypatch):
            monkeypatch.setitem(SIGNS, "automatic", 1)

        @pytest.fixture
        def flip(monkeypatch):
            monkeypatch.setitem(SIGNS, "own", -1)

        pytestmark = pytest.mark.kernvet(cases=1, exitfirst=True, device="cpu")
        mended = kernel("swiglu", **TINY)(swiglu)
        flipped = pytest.mark.usefixtures("flip")(kernel("swiglu", **TINY)(swiglu))
        varied = pytest.mark.parametrize("factor", [1, 2])(kernel("swiglu", **TINY)(swiglu))
        unjudged = kernel("swiglu", skip={"values": "slow"}, **TINY)(swiglu)
        strictly = pytest.mark.kernvet(strict=True)(kernel("swiglu", skip={"values": "slow"}, **TINY)(swiglu))
    """
    result = pytester.runpytest_subprocess(tmp_path / kernel_file(source, "test_mine.py"))
    result.assert_outcomes(passed=2, failed=3)
    lines = [
        "FAIL flipped*",
        "varied: `parametrize` cannot*check(*",
        "strictly: incomplete*",
        "*unjudged is incomplete*",
    ]
    result.stdout.fnmatch_lines(lines)


def test_the_plugin_and_the_command_line_import_nothing_heavy():
    code = "import sys, kernvet.verify.plugin, kernvet.verify.cli.main\n"
    code += "print(*{'torch', 'hypothesis', 'numpy'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


def test_the_plugin_adds_only_its_own_few_modules_to_a_pytest_run():
    code = "import sys, pytest; before = {*sys.modules}; import kernvet.verify.plugin; print(*{*sys.modules} - before)"
    added = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    own = {"", ".errors", ".plugin", ".ranks", ".ranks.torchrun", ".ranks.torchrun.launch", ".spec", ".spec.marker"}
    assert {x.removeprefix("kernvet").removeprefix(".verify") for x in added} <= own | {"difflib"}
