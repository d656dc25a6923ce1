"""A sheet as people save it describes the same cases as a clean one, or the message names the row and the column."""

import re
import zipfile
from pathlib import Path

import openpyxl
import pytest

from kernvet.fixtures import Space
from kernvet.fixtures.casefiles import cells, sheet
from kernvet.fixtures.casefiles.fields import Fields
from kernvet.fixtures.casefiles.files import BadFile, kind_of
from kernvet.verify.casefiles.describe import case_from, flag_fields, names_of
from kernvet.verify.casefiles.rows import chosen, known_columns, read_rows
from kernvet.verify.ops.catalogue import OPS

CLEAN = """\
Testcase_Name,op_name,B,N1,S1,S2,D,dtype,ori_sparse_size,ori_sparse_mode,sinks,ori_mask_mode,ori_win_left,\
seqlens_list_q,deterministic,owner
滑动窗口,sparse_flash_mla_grad,1,8,4096,32768,64,bf16,32,full,randn,4,127,[4096],True,王伟
two,sparse_flash_mla_grad,2,16,20,70,64,fp32,16,full,no,3,-1,"[7, 20]",False,李娜
"""


def read(data, name="cases.csv", which=None):
    if data is not None:
        Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    table = sheet.read(Path(name), kind_of(Path(name)), set(map(cells.key, known_columns())), which)
    return read_rows(table, Fields({}), [], 0)


def meaning(requests):
    return [(x.name, x.case, x.deterministic, x.problem) for x in requests]


def test_cann_columns_describe_compressed_mla():
    (window, two), notes = read(CLEAN)
    assert (window.case.op, window.case.dtype, window.deterministic) == ("compressed_mla", "bfloat16", True)
    assert (window.case.heads, window.case.head_dim, window.case.topk, window.case.kv_lens) == (8, 64, 32, (32768,))
    assert window.case.active_options == {"scale": 0.125, "sinks": True, "window": (127, 0), "indices": "full"}
    assert (two.case.q_lens, two.case.kv_lens, two.case.q_len) == ((7, 20), (70, 70), 27)
    assert two.case.active_options == {"scale": 0.125, "causal": True, "indices": "full"}
    assert notes == ["Columns that kernvet does not read, and carries through: owner."]


MESSY = {
    "title": "GLM-5 cases, week 12\n\n" + CLEAN,
    "upper case": CLEAN.replace("op_name", "OP Name ").replace("N1", "n1").replace("bf16", "BF16"),
    "semicolons": re.sub(r",(?! )", ";", CLEAN),
    "tabs in UTF-16": re.sub(r",(?! )", "\t", CLEAN).encode("utf-16"),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "blank rows and a footer": CLEAN.replace("\ntwo", "\n\n,,,,\ntwo") + "\nChecked on Monday\n",
    "a comment and a total": CLEAN.replace("\ntwo", "\n# small, for CI\ntwo") + "Total,,3,24,4116\n",
    "flags": CLEAN.replace("True", "1").replace("False", "FALSE"),
    "floats": CLEAN.replace(",4096,", ",4096.0,").replace(",32768,", ",3.2768E+04,"),
    "multiples": CLEAN.replace("32768", "32K").replace("[4096]", "4k"),
    "thousands": CLEAN.replace("32768", '"32,768"'),
}


@pytest.mark.parametrize("kind", MESSY)
def test_a_messy_sheet_means_what_the_clean_one_does(kind):
    assert meaning(read(MESSY[kind])[0]) == meaning(read(CLEAN)[0])


def test_gbk_gives_the_same_cases_and_its_encoding_is_said_to_be_a_guess():
    requests, notes = read(CLEAN.encode("gbk"))
    assert [x.case for x in requests] == [x.case for x in read(CLEAN)[0]]
    assert notes[0].startswith("The file is not UTF-8, and was read as ")
    assert requests[0].name == "滑动窗口" or "read as cp1252" in notes[0]


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *((name, "utf-8") for name in ("Zoë Bâtî-Façônné", "ÀÉÎÕÜ çççé", "王伟")),
        *(("Größe", encoding) for encoding in ("cp1252", "utf-16", "utf-32")),
        ("plain", "utf-16-le"),  # with no byte order mark, it is valid UTF-8 too
    ],
)
def test_a_name_is_read_as_it_was_typed(name, encoding):
    (request,), notes = read(f"name,op,dtype,q_len,heads,head_dim\n{name},attention,bf16,8,2,64\n".encode(encoding))
    assert request.name == name and bool(notes) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",8,4096", ",eight,4096", "column N1 (D) holds 'eight': it must be a whole number"),
        (",8,4096", ",8.5,4096", "column N1 (D) holds '8.5'"),
        (",8,4096", ",,4096", "column N1 (D) is empty"),
        ("32768", "32.000", "it may mean 32 or 32000"),
        ("32768", "=2^15", "column S2 (F) holds '=2^15': a formula"),
        ("32,full", "32,random", "column ori_sparse_mode (J) holds 'random': kernvet reads only full"),
        ("4,127", "2,127", "column ori_mask_mode (L) holds '2'"),
        ("[4096]", "[2048]", "its longest length must be S1"),
        ("[4096]", "[4096, 1]", "needs quotes"),
        ("True", "maybe", "column deterministic (O) holds 'maybe'"),
    ],
)
def test_a_bad_cell_is_named_and_spoils_only_its_row(old, new, message):
    (bad, good), _ = read(CLEAN.replace(old, new, 1))
    assert (bad.row.number, bad.case) == (2, None) and message in bad.problem and good.case


def test_own_columns_describe_any_op():
    text = "op,q_lens,heads,window,mask,scale,tokens,hidden,clamp\n"
    text += (
        'varlen_attention,3;9,2,"(5, -1)",,1,,,\nswiglu,,,,no,,7,1K,"7,5"\nattention,,,,TRUE,,,,\nswiglu,,4,,,,7,,\n'
    )
    (packed, swiglu, masked, mixed), _ = read(text)
    assert (packed.case.kv_lens, packed.case.window, packed.case.scale) == ((3, 9), (5, -1), 1.0)
    assert (swiglu.case.tokens, swiglu.case.hidden, swiglu.case.clamp) == (7, 1024, 7.5)
    assert "mask" in OPS["attention"].family.build(masked.case, None)
    assert "column heads (C) holds '4': swiglu has no such column" in mixed.problem


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_a_case_can_be_pasted_from_a_report(op):
    for case in op.family.directed(Space(), "cpu")[:40]:
        again = case_from(op, flag_fields([str(case)], "--shape", names_of(op)))
        assert str(again) == str(case) and again.documents == case.documents


def test_a_workbook_with_notes_merged_cells_and_a_far_formatted_cell():
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    for title, heads in (("MHA", 4.0), ("GQA", 8)):
        page = book.create_sheet(title)
        for row in (["Week 12"], ["Op", "Dtype", "Heads", "Causal"], ["attention", "fp16", heads, True], ["attention"]):
            page.append(row)
        page["C4"] = 2
        page.merge_cells("B3:B4")
        page["XFD1048576"].number_format = "0.00"
    book.save("cases.xlsx")
    first, second = (x.case for x in read(None, "cases.xlsx")[0])
    assert (first.heads, first.causal, second.heads, second.dtype) == (4, True, 2, "float16")
    assert read(None, "cases.xlsx", "gqa")[0][0].case.heads == 8
    with pytest.raises(BadFile, match="no sheet 'MLA'; its sheets are 'Sheet', 'MHA', 'GQA'"):
        read(None, "cases.xlsx", "MLA")


def test_rows_are_picked_by_number_range_and_name():
    requests, _ = read("name,op,heads\n" + "".join(f"{x},attention,2\n" for x in ("a_det", "a", "b_det", "b", "c")))
    picked = {text: [x.name for x in chosen(requests, text)] for text in ("3", "2,5-", "*_DET", "c,3-4")}
    assert picked == {
        "3": ["a"],
        "2,5-": ["a_det", "b", "c"],
        "*_DET": ["a_det", "b_det"],
        "c,3-4": ["a", "b_det", "c"],
    }
    with pytest.raises(ValueError, match="the cases are in rows 2 to 6"):
        chosen(requests, "1")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "it is empty"),
        ("apples,pears\n1,2\n", "no header was found"),
        ("op,heads\n", "no rows below its header"),
        ("op,heads,Heads\nattention,1,2\n", "columns B and C are both named"),
        ('op,heads,name\nattention,1,"a\nattention,2,b\n', "a quote in row 2 is left open"),
        ("op,heads\n" + "attention,1\n" * 5001, "more than 5,000 rows"),
        (b"x" * (16 * 2**20 + 1), "a sheet may have 16"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\xff\xfe", "binary data"),
        (b"PK\x03\x04 and no more", "cut short or damaged"),
    ],
    ids=lambda x: x[:20],
)
def test_a_file_that_is_no_usable_sheet(data, message):
    with pytest.raises(BadFile, match=message):
        read(data)


def test_a_workbook_that_unzips_to_too_much_is_not_opened():
    with zipfile.ZipFile("cases.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", bytes(65 * 2**20))
    with pytest.raises(BadFile, match="it unzips to 65 MiB"):
        read(None, "cases.xlsx")
