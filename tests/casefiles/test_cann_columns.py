"""Rows in the columns of CANN's own tests, and columns that no row reads."""

import csv
import json
from pathlib import Path

import pytest
import torch

from kernvet import refs
from kernvet.fixtures import Case, inputs
from kernvet.fixtures.casefiles import cells, sheet
from kernvet.verify.casefiles.as_sparse import sparse_forms
from kernvet.verify.casefiles.describe import case_from, flag_fields, names_of
from kernvet.verify.casefiles.rows import known_columns, read_rows
from kernvet.verify.casefiles.stored import stand_in
from kernvet.verify.casefiles.unread import unread_columns
from kernvet.verify.ops.catalogue import OPS

ROW = {"template_mode": "CSA", "layout_q": "TND", "layout_kv": "TND", "q_type": "FP16", "ori_kv_type": "torch.float16"}
ROW |= {"B": 2, "S1": 5, "S2": 42, "N1": 2, "N2": 1, "D": 16, "K": 6, "cmp_ratio": 4, "cmp_mask_mode": 3}
ROW |= {"ori_mask_mode": 4, "ori_win_left": 7, "ori_win_right": 0}
RAW = {"template_mode": "ORI_SPARSE", "K1": 9}
UNEVEN = {"cu_seqlens_q": [0, 3, 8], "cu_seqlens_ori_kv": [0, 30, 72]}


def write(*rows):
    with open("cases.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
    return sheet.read(Path("cases.csv"), "csv", set(map(cells.key, known_columns())))


def request_for(row, *overrides):
    return read_rows(write(row), flag_fields(overrides, "--set", known_columns()), [], 0)[0][0]


def case_for(**cells):
    request = request_for(ROW | cells)
    assert not request.problem
    return request.case


def test_a_row_keeps_its_dtype_and_its_compressed_keys():
    request = request_for(ROW)
    assert (request.cann_op, request.case.dtype, request.case.cmp_topk) == ("sparse_flash_mla", "float16", 6)
    raw = {"scale": 0.25, "sinks": True, "window": (7, 0)}
    assert request.case.active_options == raw | {"cmp_ratio": 4, "cmp_causal": True, "cmp_indices": "full"}
    assert request_for(ROW, "dtype=fp32").case.dtype == "float32"
    assert not case_for(use_sinks=False).sinks and not case_for(sinks="none").sinks


@pytest.mark.parametrize(
    ("cells", "tensors"),
    [
        ({"template_mode": "SWA", "K1": 9, "cmp_kv_type": "FP8"}, set()),
        ({"template_mode": "HCA"}, {"cmp_kv"}),
        (RAW, {"indices"}),
        (RAW | {"ori_mask_mode": 0}, {"indices", "topk_length"}),
        (RAW | {"ori_mask_mode": 0, "ori_kv_topk_mode": "no"}, {"indices"}),
        (RAW | {"ori_mask_mode": 0, "ori_topk_mode": "no"}, {"indices"}),
        (RAW | {"template_mode": "ORI_CMP_SPARSE"}, {"indices", "cmp_kv", "cmp_indices"}),
        ({"template_mode": "", "cmp_mask_mode": 0}, {"cmp_kv", "cmp_indices", "cmp_topk_length"}),
        ({"template_mode": "", "K": ""}, {"cmp_kv"}),
        ({"template_mode": "", "K": 0, "cmp_ratio": ""}, set()),
        ({"template_mode": "", "kv_input_mode": "ori"}, set()),
        ({"template_mode": "SWA", "actlen_mode": "random"}, {"seqused_q", "seqused_kv"}),
    ],
)
def test_the_modes_choose_the_tensors(cells, tensors):
    always = {"q", "kv", "grad_out", "sinks", "cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_cmp"}
    assert inputs(case_for(**cells)).keys() - always == tensors


def test_lengths_reach_the_kernel_as_written():
    used = {"seqused_q": [1, 0], "seqused_ori_kv": [17, 42], "seqused_cmp_kv": [4, 10], "cmp_residual_kv": [1, 2]}
    built = inputs(case_for(**UNEVEN, **used, cu_seqlens_cmp_kv=[0, 7, 17], T1=8, T2=72, T3=17))
    names = ("cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_cmp", "seqused_q", "seqused_kv")
    assert [built[x].tolist() for x in names] == [[0, 3, 8], [0, 30, 72], [0, 7, 17], [1, 0], [17, 42]]
    assert case_for(T1=9).q_lens == (4, 5)
    paged = case_for(layout_kv="PA_BBND", block_size1=8, block_size2=8, seqused_ori_kv=[17, 40], T2=1)
    assert paged.kv_lens == (17, 40) and (inputs(paged)["block_table"] >= 0).sum(1).tolist() == [3, 5]
    padded = case_for(layout_q="BSND", seqused_q=2)
    assert (padded.q_lens, inputs(padded)["seqused_q"].tolist()) == ((5, 5), [2, 2])


def test_indices_and_their_lengths_follow_their_modes():
    def built(**cells):
        tensors = inputs(case_for(K=12, **cells))
        return (tensors["cmp_indices"] >= 0).sum(1), tensors["cmp_topk_length"]

    listed, lengths = built(cmp_kv_topk_mode="fullK")
    assert listed.tolist() == lengths.tolist() == [9, 9, 10, 10, 10] * 2
    for fewer in (built(cmp_kv_topk_mode="random")[1], built(cmp_sparse_indices_mode="random", cmp_topk_length=1)[0]):
        assert ((fewer >= 1) & (fewer <= listed)).all() and (fewer < listed).any()
    assert built(cmp_topk_length=list(range(10)))[1].tolist() == list(range(10))
    assert sorted(inputs(case_for(**RAW))["indices"][0].tolist()) == [-1, *range(30, 38)]  # just the window


def test_values_fill_their_ranges_and_the_case_outlasts_a_file_and_a_report():
    ranges = {"q_datarange": "[-2, 2]", "ori_kv_datarange": "[0.5, 1e1]", "cmp_kv_datarange": "[-1e-5, 0]"}
    case = case_for(**ranges, q_type="fp32", ori_kv_type="fp32", B=1, seqused_q=[1], cmp_topk_length=[3])
    for name, (low, high) in {"q": (-2, 2), "kv": (0.5, 10), "cmp_kv": (-1e-5, 0)}.items():
        least, most = inputs(case)[name].aminmax()
        assert low <= least < low + (high - low) / 10 and high - (high - low) / 10 < most <= high
    op = OPS[case.op]
    assert Case.from_json(json.loads(json.dumps(case.to_json()))) == case
    assert str(case_from(op, flag_fields([str(case)], "--shape", names_of(op)))) == str(case)


@pytest.mark.parametrize(
    ("cells", "column", "why"),
    [
        ({"cmp_kv_type": "BF16"}, "cmp_kv_type", "one dtype"),
        ({"dtype": "bf16"}, "q_type", "one dtype"),
        ({"ori_kv_type": "torch.float8_e4m3fn"}, "ori_kv_type", "fp32, bf16 or fp16"),
        ({"template_mode": "XSA"}, "template_mode", "reads only SWA"),
        ({"template_mode": "", "K1": 4}, "K1", "needs the template_mode"),
        ({"kv_input_mode": "ori"}, "kv_input_mode", "contradicts"),
        ({"K": ""}, "K", "is empty"),
        ({"template_mode": "ORI_SPARSE"}, "K1", "is missing"),
        ({"cmp_mask_mode": 4}, "cmp_mask_mode", "or 3"),
        ({"layout_kv": "PA_BBND", "block_size1": 16, "block_size2": 4}, "block_size2", "one page size"),
        ({"cu_seqlens_q": [5, 10]}, "cu_seqlens_q", "3 offsets that start at 0"),
        ({"cu_seqlens_q": [0, 3, 8], "layout_q": "BSND"}, "cu_seqlens_q", "[0, 5, 10]"),
        (UNEVEN | {"T2": 84}, "T2", "add up to 72"),
        ({"seqused_q": [5, 6]}, "seqused_q", "hold only [5, 5]"),
        ({"seqused_cmp_kv": [10, 9]}, "seqused_cmp_kv", "must be [10, 10]"),
        ({"seqused_cmp_kv": [10, 10], "actlen_mode": "random"}, "seqused_cmp_kv", "needs seqused_ori_kv"),
        ({"cu_seqlens_cmp_kv": [0, 12, 24]}, "cu_seqlens_cmp_kv", "must be [0, 10, 20]"),
        ({"cmp_residual_kv": [0, 0]}, "cmp_residual_kv", "must be [2, 2]"),
        ({"cmp_topk_length": [7]}, "cmp_topk_length", "up to 6"),
        ({"q_datarange": "[-inf, inf]"}, "q_datarange", "two finite numbers"),
        ({"q_datarange": "[2, -2]"}, "q_datarange", "lower end"),
        ({"q_datarange": "[0, 1e5]"}, "q_datarange", "float16 cannot hold"),
        ({"S1EQS2": True}, "S1EQS2", "does not make lengths equal"),
        ({"topk_value_mode": 2}, "topk_value_mode", "only 1"),
        ({"batch_consistency": True}, "batch_consistency", "does not split"),
    ],
)
def test_what_cannot_run_as_written_is_refused_by_name(cells, column, why):
    problem = request_for(ROW | cells).problem
    assert problem.startswith(f"column {column} ") and why in problem


def test_a_sparse_mla_kernel_gets_the_same_row_or_none():
    declaration = stand_in(OPS["sparse_mla"], slots_read="cann").declaration
    assert list(sparse_forms(case_for(template_mode="ORI_CMP_SPARSE", K1=4), declaration)) == [
        "sparse_mla cannot express the row's cmp_ratio, cmp_causal, cmp_indices"
    ]
    cells = {"template_mode": "", "K": "", "cmp_ratio": "", "q_type": "", "ori_kv_type": "", "ori_sparse_size": 12}
    case = case_for(**cells, ori_kv_topk_mode="random", q_datarange="[0, 1]")
    (form,) = sparse_forms(case, declaration)
    packed = refs.compressed_mla(**case.options | inputs(case))
    rewritten = refs.sparse_mla(**form.inputs(), slots_read="cann")
    torch.testing.assert_close(rewritten["out"].value[0], packed["out"].value)


@pytest.mark.slow
def test_a_kernel_that_drops_the_compressed_keys_fails_and_is_told_so(kernvet, kernel_file, results):
    file = kernel_file(
        """
        from kernvet.kernels.declared.sparse import torch_compressed_mla as whole

        @kernel("compressed_mla", backward=False)
        def raw_only(q, kv, cu_q, cu_kv, *, sinks, window, seqused_kv, cmp_ratio, cmp_kv, cu_seqlens_cmp, cmp_causal):
            return whole(q, kv, cu_q, cu_kv, sinks=sinks, window=window, seqused_kv=seqused_kv)
        """
    )
    write(ROW | {"template_mode": "HCA", "seqused_ori_kv": [17, 42], "q_datarange": "[-2, 2]"})
    assert kernvet("run", "cases.csv", f"{file}:raw_only").status == 1
    assert "Cause: the compressed keys are left out" in results("cases.results.csv")[0]["details"]


OWN = {"op": "attention", "q_len": 8, "head_dim": 16}


@pytest.mark.parametrize(
    ("row", "titles", "flagged"),
    [
        (OWN, ["casual", "is_causal", "seqLen", "num_heads", "Head Size", "data type", "H", "q_type", "T1"], True),
        (ROW, ["page_size", "causal", "sparse_block_size", "N3", "ori_kv_shape", "seqused_q_values"], True),
        (OWN, ["owner", "Priority", "test type", "mask_ms", "# seq_len", "determinism", "kernvet_case", "No"], False),
        (ROW, ["result", "fulfill_percent", "block_num1", "remark", "soc_series"], False),
    ],
)
def test_an_unread_column_counts_if_it_looks_like_part_of_the_case(row, titles, flagged):
    for title in titles:
        request = request_for(row | {title: 4})
        assert bool(unread_columns(write(row | {title: 4}), request, request.case.op)) == flagged, title


def test_a_row_that_fills_in_such_a_column_runs_but_is_no_pass(kernvet, mine, results):
    write(OWN | {"casual": True}, OWN | {"casual": False})
    ran = kernvet("run", "cases.csv", f"{mine}:steady")
    first, second = results("cases.results.csv")
    assert ran.status == 0 and (first["verdict"], second["verdict"]) == ("incomplete", "pass")
    assert all("column casual is not read, but looks like causal" in text for text in (ran.text, first["details"]))
    assert kernvet("run", "cases.csv", f"{mine}:steady", "--strict", "--rows", "2").status == 2


def test_canns_k_is_not_the_k_of_topk():
    assert request_for({"op": "topk", "tokens": 3, "kv_len": 20, "k": 5}).case.topk == 5
