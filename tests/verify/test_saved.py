"""Saved failures: they open, replay elsewhere, and run first in later checks."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from kernvet.verify import UsageError, check, kernel
from kernvet.verify.failures.store import load, replay_plan

FORMAT_1 = Path(__file__).with_name("saved_format_1.json")
CASE = json.loads(FORMAT_1.read_text())["case"]


def write(name, kernel="mine", check="values", options=None, **sizes):
    case = CASE | {"dtype": "float32", "sizes": CASE["sizes"] | sizes}
    case["options"] = CASE["options"] | {"causal": False} | (options or {})
    Path(".kernvet").mkdir(exist_ok=True)
    Path(".kernvet", name).write_text(json.dumps({"format": 1, "kernel": kernel, "check": check, "case": case}))


@pytest.fixture
def shapes():
    return []


@pytest.fixture
def mine(small, attend, shapes):
    """Wrong at one size, which no named case has."""

    def mine(q, k, v):
        shapes.append((*q.shape, k.shape[1]))
        return attend(q, k, v)[0] * (2 if (q.shape[1], k.shape[1]) == (77, 3) and not Path("mended").exists() else 1)

    return kernel("attention", backward=False, **small)(mine)


def test_a_saved_failure_runs_first_and_leaves_the_plan_as_it_was(mine, shapes):
    plain = check(mine, cases=3, isolate=False)
    planned, shapes[:] = list(shapes), []
    write("mine-0123abcd.json", q_len=77, kv_len=3)
    Path("mended").touch()
    report = check(mine, cases=3, isolate=False)
    assert shapes[0] == (1, 77, 1, 16, 3) and shapes[-len(planned) :] == planned and report.cases == plain.cases + 1
    assert "Saved failures ran first: .kernvet/mine-0123abcd.json now passes" in str(report)

    Path("mended").unlink()
    report = check(mine, cases=3, isolate=False, raises=False)
    assert report.verdict == "fail" and report.to_json()["saved"] == {".kernvet/mine-0123abcd.json": "fails"}


def test_a_second_check_tells_the_same_story_and_saves_nothing_new(small, attend):
    def drops_key_32(q, k, v):
        kept = torch.arange(k.shape[1]) != 32
        return attend(q, k[:, kept], v[:, kept])[0]

    declared = kernel("attention", backward=False, **small)(drops_key_32)
    first, second = (check(declared, exitfirst=True, raises=False, isolate=False) for _ in range(2))
    assert second.cases == 1 and list(second.saved) == [first.failures[0].replay]
    assert second.failures[0].message == first.failures[0].message and len([*Path(".kernvet").iterdir()]) == 1


def test_a_failure_is_on_disk_while_it_is_shrunk(small, attend):
    on_disk = set()

    def mine(q, k, v):
        on_disk.update(load(path).case for path in Path(".kernvet").glob("*.json"))
        return attend(q, k, v)[0] * 2

    declared = kernel("attention", backward=False, **small)(mine)
    (failure,) = check(declared, exitfirst=True, raises=False, isolate=False).failures
    assert on_disk == {failure.first_case} and [*Path(".kernvet").iterdir()] == [Path(failure.replay)]


def test_what_only_fuzz_tries_still_fails_in_a_check(small, attend):
    def mine(q, k, v):
        return attend(q, k, v)[0].nan_to_num()

    write("mine-0123abcd.json", check="nan")
    report = check(kernel("attention", backward=False, **small)(mine), cases=0, raises=False, isolate=False)
    assert [(x.check, x.steady) for x in report.failures] == [("nan", True)] and report.checks["nan"] == 1


def test_damaged_and_foreign_files_get_a_note_and_other_kernels_none(mine):
    write("other-0123abcd.json", kernel="other", q_len=77, kv_len=3)
    write("mine-11111111.json", head_dim=32, options={"scale": 32**-0.5})
    Path(".kernvet/mine-22222222.json").write_text('{"format": 1, "ca')
    Path(".kernvet/photo.png").write_bytes(b"\x89PNG\0\xff")
    Path(".kernvet/folder").mkdir()
    report = check(mine, cases=3, isolate=False)
    notes = sorted(note for note in report.notes if ".kernvet" in note)
    assert report.verdict == "pass" and not report.saved and len(notes) == 3
    assert "22222222.json is not a saved" in notes[0] and "photo.png" in notes[1] and "declaration excludes" in notes[2]


def test_a_failure_replays_in_another_folder_on_another_device_and_under_another_name(kernel_file):
    source = "{} = kernel('attention', **SMALL)(lambda q, k, v: attend(q, k, v))"
    write("saved.json")
    saved = Path(".kernvet/saved.json")
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"target": "old.py:old", "device": "cuda:3"}))
    with pytest.raises(UsageError, match=r"(?s)old.py: no such file.*kernvet replay .kernvet/saved.json FILE.py:NAME"):
        replay_plan(saved, load(saved), None)
    target, device = replay_plan(saved, load(saved), kernel_file(source.format("new"), "new.py"))
    assert (target.name, device) == ("new", None)

    Path("copy").mkdir()
    shutil.move(kernel_file(source.format("old"), "old.py"), "copy")
    shutil.move(".kernvet", "copy")
    assert replay_plan("copy" / saved, load("copy" / saved), None)[0].locator == "copy/old.py:old"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_failure_of_format_1_opens(encoding):
    Path("saved.json").write_text(FORMAT_1.read_text().replace("\n", "\r\n"), encoding=encoding)
    saved = load(Path("saved.json"))
    assert (saved.check, saved.case.kv_len, saved.case.causal) == ("values", 65, True)


def test_a_file_that_another_tool_has_rewritten_gives_the_same_case():
    Path("saved.json").write_text(json.dumps(json.loads(FORMAT_1.read_text(), parse_int=float), sort_keys=True))
    assert repr(load(Path("saved.json"))) == repr(load(FORMAT_1))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: '{"format": 1, "kernels": []}', "it is a report"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "has format 2"),
        (lambda text: text.replace('"format": 1', '"format": "1"'), "format must be a number"),
        (lambda text: text.replace('"kv_len": 65', '"kv_len": "65"'), "sizes cannot be"),
        (lambda text: text.replace('"kv_heads": 1', '"kv_heads": 5'), "multiple of kv_heads"),
        (lambda text: text.replace('"ranks": 1', '"ranks": 5000'), "no machine could run"),
        (lambda text: text.replace('"period": null', '"period": [{}, 1]'), "period cannot be"),
        (lambda text: text.replace('"causal": true', '"causal": "yes"'), "causal cannot be 'yes'"),
        (lambda text: text.replace('"attention"', '"conv"'), "unknown op 'conv'"),
    ],
)
def test_a_damaged_file_names_its_cause(spoil, message):
    Path("saved.json").write_text(spoil(FORMAT_1.read_text()))
    with pytest.raises(UsageError, match=message):
        load(Path("saved.json"))
