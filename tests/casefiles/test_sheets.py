"""`kernvet run` on sheets."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest

OWN = "name,q_len,heads,head_dim,deterministic,owner\n"
CANN = """\
Testcase_Name,op_name,B,N1,S1,S2,D,dtype,ori_sparse_size,sinks,ori_mask_mode,ori_win_left,seqlens_list_q,deterministic
window,sparse_flash_mla_grad,1,8,9,50,16,bf16,12,randn,4,7,,True
causal,sparse_flash_mla_grad,2,3,9,40,16,bf16,5,randn,3,-1,,False
packed,sparse_flash_mla_grad,2,4,8,30,16,bf16,6,randn,3,-1,"[3, 8]",True
"""


def test_pairs_get_their_own_kernels_and_an_overhead(kernvet, mine, results):
    text = OWN + "a_det,20,2,8,TRUE,Ann\na,20,2,8,0,Bo\nb_det,33,2,8,1,\nb,33,2,8,FALSE,\n"
    Path("cases.csv").write_text(text)
    ran = kernvet("run", "cases.csv", mine, "--json", "r.json", "--junit", "r.xml", "--html", "r.html")
    *rows, mean, highest, lowest = results("cases.results.csv")
    assert ran.status == 0 and ran.text.count("owner") == 1 and Path("cases.csv").read_text() == text
    assert [(x["verdict"], x["kernel"]) for x in rows] == [("pass", "steady"), ("pass", "unsteady")] * 2
    assert (rows[0]["owner"], rows[0]["determinism"], rows[1]["determinism"][:7]) == ("Ann", "repeats", "varies:")
    for column, figure in (("time_overhead_percent", "backward_ms"), ("memory_overhead_percent", "peak_memory_mib")):
        overheads = [100 * (float(a[figure]) / float(b[figure]) - 1) for a, b in (rows[:2], rows[2:])]
        summary = [sum(overheads) / 2, max(overheads), min(overheads)]
        written = [float(x[column]) for x in (rows[0], rows[2], mean, highest, lowest)]
        assert written == pytest.approx([*overheads, *summary], abs=3, rel=0.01)
    report = json.loads(Path("r.json").read_text())
    assert len(report["kernels"]) == len(report["benchmark"]) == Path("r.xml").read_text().count("<testsuite ") == 4


def test_a_row_that_asks_for_determinism_fails_without_it(kernvet, mine, results):
    Path("cases.csv").write_text(OWN + "a,40,2,8,TRUE,\n")
    assert kernvet("run", "cases.csv", f"{mine}:unsteady").status == 1
    assert "the row asks for determinism" in results("cases.results.csv")[0]["details"]


def test_a_wrong_kernel_is_diagnosed_and_can_be_replayed(kernvet, mine, results):
    Path("cases.csv").write_text(OWN + "a,9,1,8,,\n")
    assert kernvet("run", "cases.csv", f"{mine}:unscaled").status == 1
    (row,) = results("cases.results.csv")
    assert row["verdict"] == "fail" and "the scores are not scaled" in row["details"]
    assert kernvet("replay", row["details"].rpartition("kernvet replay ")[2]).status == 1


@pytest.mark.parametrize("kernel", ["torch_compressed_mla", "torch_sparse_mla"])
def test_cann_rows_run_on_either_op(kernvet, results, kernel):
    Path("cases.csv").write_text(CANN)
    assert kernvet("run", "cases.csv", kernel).status == 0
    assert [(x["verdict"], x["kernel"]) for x in results("cases.results.csv")] == [("pass", kernel)] * 3


def test_a_cann_row_that_tilelang_cannot_take_runs_on_plain_torch(kernvet, results):
    Path("cases.csv").write_text(CANN)
    assert kernvet("run", "cases.csv", "--rows", "causal", "--set", "D=2K").status == 0
    assert [(x["verdict"], x["kernel"]) for x in results("cases.results.csv")] == [("pass", "torch_compressed_mla")]


def test_a_row_that_is_rewritten_for_sparse_mla_keeps_its_answers():
    from kernvet.verify.casefiles.as_sparse import sparse_forms
    from kernvet.verify.casefiles.stored import stand_in
    from kernvet.verify.numerics.oracle import Oracle
    from kernvet.verify.ops.catalogue import OPS

    options = {"window": (4, 1), "indices": "full", "sinks": True}
    case = OPS["compressed_mla"].family.make("float32", {"topk": 9}, options, {"q_len": (3, 8), "kv_len": (20, 11)})
    sparse = stand_in(OPS["sparse_mla"]).declaration
    (form,) = sparse_forms(case, sparse)
    packed = Oracle(stand_in(OPS["compressed_mla"]).declaration, case, "cpu").compute()
    rewritten = Oracle(sparse, form.case, "cpu", form.inputs()).compute()
    assert all(rewritten[name].value[0].allclose(packed[name].value) for name in ("out", "dq", "dkv"))


@pytest.mark.slow
def test_cann_rows_get_the_tilelang_kernel_of_their_mode(kernvet, results):
    pytest.importorskip("tilelang")
    Path("cases.csv").write_text(CANN.replace("bf16", "fp32"))
    assert kernvet("run", "cases.csv", "--rows", "2-3").status == 0
    kernels = [x["kernel"] for x in results("cases.results.csv")]
    assert kernels == ["tilelang_compressed_mla", "tilelang_compressed_mla_atomic"]


def test_rows_that_cannot_run_say_why_and_the_others_do(kernvet, mine, results):
    rows = ["fine,8,1,8,", "typo,many,1,8,", "vast,64M,64,128,", "endless,1M,1,8,", "narrow,8,1,8,bf16"]
    Path("cases.csv").write_text("\n".join(["name,q_len,heads,head_dim,dtype", *rows]))
    ran = kernvet("run", "cases.csv", f"{mine}:steady")
    fine, typo, vast, endless, narrow = results("cases.results.csv")
    assert ran.status == 2 and "row 3: column q_len (B) holds 'many'" in ran.text
    assert [x["verdict"] for x in (fine, typo, vast, endless, narrow)] == ["pass", "invalid", *["skipped"] * 3]
    assert "GiB of memory, and" in vast["details"] and "hours on this CPU" in endless["details"]
    assert narrow["details"] == "steady: it takes float32, not bfloat16"
    assert kernvet("run", "cases.csv", f"{mine}:steady", "--rows", "vast").status == 2
    assert kernvet("run", "cases.csv", f"{mine}:steady", "--rows", "vast", "--set", "q_len=3 heads=1").status == 0


def test_nothing_is_overwritten_and_formulas_stay_text(kernvet, mine, results):
    book = openpyxl.Workbook()
    book.active.append(["name", "q_len", "heads", "verdict", "note"])
    book.active.append(["=1+1", 4, 1, "old", "@home"])
    book.save("cases.xlsx")
    before = Path("cases.xlsx").read_bytes()
    for flags in ([], [], ["--output", "out.csv"]):
        assert kernvet("run", "cases.xlsx", f"{mine}:steady", *flags).status == 0
    for name in ("cases.results.xlsx", "cases.results-2.xlsx"):
        row = openpyxl.load_workbook(name).active[2]
        assert [x.value for x in row[:6]] == ["=1+1", 4, 1, "old", "@home", "pass"] and row[0].data_type == "s"
    (row,) = results("out.csv")
    assert (row["name"], row["note"], row["verdict"], row["kernvet_verdict"]) == ("'=1+1", "'@home", "old", "pass")
    for flags in (["--output", "cases.xlsx"], ["--output", "out.csv"], ["--json", "cases.xlsx"]):
        assert kernvet("run", "cases.xlsx", f"{mine}:steady", *flags).status == 2
    assert Path("cases.xlsx").read_bytes() == before


def test_a_result_sheet_runs_again(kernvet, mine, results):
    Path("cases.csv").write_text(OWN + "a_det,5,1,8,1,\na,5,1,8,0,\n")
    assert kernvet("run", "cases.csv", mine).status == kernvet("run", "cases.results.csv", mine).status == 0
    assert [list(x) for x in results("cases.results.results.csv")] == [list(x) for x in results("cases.results.csv")]


def test_finished_rows_are_on_disk_and_survive_an_interruption(kernel_file, results):
    file = kernel_file(
        """
        @kernel("attention", **SMALL)
        def stalls(q, k, v):
            if q.shape[1] == 7:
                print("stalling", flush=True)
                time.sleep(600)
            return attend(q, k, v)
        """
    )
    Path("cases.csv").write_text("q_len,head_dim\n5,16\n7,16\n9,16\n")
    command = [sys.executable, "-m", "kernvet.verify", "run", "cases.csv", file]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if "stalling" in line)
        meanwhile = [x["verdict"] for x in results("cases.results.csv")]
        process.send_signal(signal.SIGTERM)
        assert "--rows 3-" in process.stdout.read() and process.wait() == 130
    assert meanwhile == [x["verdict"] for x in results("cases.results.csv")] == ["pass", "not run", "not run"]


def test_an_invalid_row_is_an_error_in_junit_and_a_misspelt_column_gets_a_guess(kernvet):
    Path("cases.csv").write_text("op,q_len,heads,kv_heads,casual\nattention,8,2,2,1\nattention,8,3,2,1\n")
    ran = kernvet("run", "cases.csv", "--junit", "report.xml")
    xml = Path("report.xml").read_text()
    assert ran.status == 2 and "did you mean causal?" in ran.text
    assert 'errors="1"' in xml and "heads (3) must be a multiple of kv_heads (2)" in xml
