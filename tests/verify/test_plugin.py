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


def test_the_plugin_and_the_command_line_import_nothing_heavy():
    code = "import sys, kernvet.verify.plugin, kernvet.verify.cli.main\n"
    code += "print(*{'torch', 'hypothesis', 'numpy'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


def test_the_plugin_adds_only_its_own_few_modules_to_a_pytest_run():
    code = "import sys, pytest; before = {*sys.modules}; import kernvet.verify.plugin; print(*{*sys.modules} - before)"
    added = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    own = {"", ".errors", ".plugin", ".ranks", ".ranks.torchrun", ".ranks.torchrun.launch", ".spec", ".spec.marker"}
    assert {x.removeprefix("kernvet").removeprefix(".verify") for x in added} <= own | {"difflib"}
