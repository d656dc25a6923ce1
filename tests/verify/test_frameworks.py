"""A framework's own ways: its set-up, its refusals, its build locks and its merges."""

import re
from pathlib import Path

import pytest
from torch.utils.file_baton import FileBaton

from kernvet.fixtures.attention.family import ATTENTION
from kernvet.verify import UsageError, check, kernel
from kernvet.verify.ranks.build_locks import BuildLocks

SOURCE = """
    import math
    from torch.utils.file_baton import FileBaton
    from kernvet.kernels import stand_ins
    from kernvet.verify import layer

    CP = dict(SMALL, partition="contiguous", backward=False)
    STATE = {}

    def shares(x, group):
        parts = [torch.empty_like(x := x.contiguous()) for _ in range(group.size())]
        dist.all_gather(parts, x, group=group)
        return parts

    def gathered(q, k, v, group):
        return attend(q, *(torch.cat(shares(x, group), 1) for x in (k, v)))

    def own_copy(group, mesh, mode):
        dist.barrier()
        open(f"setup-{mode}-{dist.get_world_size()}-{dist.get_rank()}-{mesh.size()}-{os.getpid()}", "x").close()
        STATE.update(mode=mode, group=dist.new_group(dist.get_process_group_ranks(group)))

    @kernel("attention", setup=own_copy, params={"mode": ["a", "b"]}, **CP)
    def copies(q, k, v, *, mode):
        return gathered(q, k, v, STATE["group"]) + (STATE["mode"] != mode)

    def by_blocks(group):
        assert group.size() != 3, "ranks must be a power of two"
        for first in range(0, dist.get_world_size(), group.size()):
            created = dist.new_group(ranks := range(first, first + group.size()))
            STATE.update({"group": created} if dist.get_rank() in ranks else {})

    @kernel("attention", setup=by_blocks, refuses=[(AssertionError, "power of two"), NotImplementedError], **CP)
    def blocks(q, k, v):
        if q.shape[2] == 3:
            STATE["sent"] = dist.isend(q, group=STATE["group"], group_dst=1 - STATE["group"].rank())
            raise NotImplementedError
        assert q.shape[2] != 5, "something else"
        assert not STATE.get("sent"), "these workers have a message on its way"
        return gathered(q, k, v, STATE["group"])

    @kernel("attention", setup=lambda: 1 / 0, **CP)
    def broken_setup(q, k, v, *, group): ...

    @kernel("attention", **CP)
    def late_groups(q, k, v, *, group):
        return gathered(q, k, v, dist.new_group())

    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * (STATE["scale"] if self.sharded else 1)

    @layer(inputs={"x": "tokens 8"}, outputs={"y": "tokens 8"}, split="tokens", partition="contiguous",
           setup=lambda: STATE.update(scale=1), dtypes=["float32"], devices=["cpu"], sizes={"tokens": [8]})
    def block(group):
        module = Scaled(8, 8)
        module.sharded = group is not None
        return module

    ONE = {"ranks": [2], "q_len": [12], "kv_len": [12], "head_dim": [16], "value_dim": [16], "batch": [1]}

    @kernel("attention", **CP | {"sizes": ONE})
    def builds(q, k, v, *, group):
        if group.rank() and FileBaton("build.lock").try_acquire():
            open("was-locked", "w").close()
            time.sleep(60)
        while not os.path.exists("build.lock"):
            time.sleep(0.01)
        raise ValueError

    @kernel("attention", setup=lambda: stand_ins.install("flash_attn"), **SMALL | {"dtypes": ["float16"]})
    def on_a_stand_in(q, k, v):
        from flash_attn import flash_attn_func
        return flash_attn_func(q, k, v)

    def merging(change, of_scores=lambda x: x, **keywords):
        def merged(q, k, v, *, group):
            keys, values = (shares(x.float().repeat_interleave(q.shape[2] // x.shape[2], 2), group) for x in (k, v))
            scores = [of_scores(torch.einsum("bqhd,bkhd->bqhk", q.float(), x) * q.shape[-1] ** -0.5) for x in keys]
            parts = [torch.einsum("bqhk,bkhd->bqhd", s.softmax(-1), x) for s, x in zip(scores, values)]
            weights = change(torch.stack([s.logsumexp(-1, keepdim=True) for s in scores])).softmax(0)
            return (torch.stack(parts) * weights).sum(0).to(q.dtype)
        return kernel("attention", **CP | keywords)(merged)

    zero_lse = merging(torch.zeros_like)
    base_two = merging(lambda lse: lse / math.log(2))
    no_scores = merging(lambda lse: lse, of_scores=torch.zeros_like)
    rounded_lse = merging(lambda lse: lse.bfloat16().float(), dtypes=["bfloat16"])
    rounded_scores = merging(lambda lse: lse, of_scores=lambda x: x.bfloat16().float(), dtypes=["bfloat16"])
"""


def case(ranks=2, heads=1, **more):
    sizes = {"batch": 1, "q_len": 12, "kv_len": 12, "heads": heads, "kv_heads": heads, "head_dim": 16, "value_dim": 16}
    return ATTENTION.make("float32", sizes | {"ranks": ranks}).replace(**more)


@pytest.fixture
def run(kernel_file):
    file = kernel_file(SOURCE)
    return lambda name, *cases, **flags: check(
        f"{file}:{name}", raises=False, **({"case": cases} if cases else {}), **flags
    )


def test_a_setup_runs_once_on_every_rank_of_the_world_for_each_of_its_params(run):
    cases = [case(subgroup=True, params={"mode": mode}, seed=seed) for seed in (0, 1) for mode in "ab"]
    report = run("copies", *cases)
    assert (report.verdict, report.cases) == ("pass", 4) and not any("whole world" in x for x in report.notes)
    ran = sorted(x.name.rpartition("-")[0] for x in Path().glob("setup-*"))
    assert ran == [f"setup-{mode}-4-{rank}-2" for mode in "ab" for rank in range(4)]


def test_a_setup_that_lays_out_the_world_itself_gets_a_whole_one(run):
    report = run("blocks", case(heads=3), case(subgroup=True), case(ranks=3))
    assert not report.failures and report.cases == 1
    assert any("ran on a whole world" in note for note in report.notes)
    assert sorted(report.refused) == ["NotImplementedError", "ranks must be a power of two"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "heads", "message"),
    [("blocks", 5, "AssertionError: something else"), ("broken_setup", 1, r"ZeroDivisionError: .* \(in its setup\)")],
)
def test_any_other_exception_fails(run, name, heads, message):
    (failure,) = run(name, case(heads=heads, subgroup=True)).failures
    assert re.search(message, failure.message)


@pytest.mark.slow
def test_new_group_inside_a_kernel_is_told_of_setup(run):
    (failure,) = run("late_groups", case(subgroup=True), timeout=2, compile_timeout=2).failures
    assert "move that call into the declaration's setup" in failure.cause


@pytest.mark.slow
def test_a_layer_has_a_setup(run):
    assert run("block", cases=0, ranks=2).verdict == "pass"


def test_a_setup_runs_in_the_calling_process_too(small, attend):
    calls = []
    declared = kernel("attention", setup=lambda: calls.append(1), **small)(lambda q, k, v: attend(q, k, v))
    assert check(declared, case=[case(1), case(1, seed=1)], isolate=False).verdict == "pass" and calls == [1]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"setup": 1}, "must be a function"),
        ({"setup": lambda rank: None}, "setup takes rank; it may only name group, mesh and the params"),
        ({"setup": lambda group: None}, "say how tokens are split"),
        ({"refuses": ["must be divisible"]}, "must be a class of exception"),
        ({"refuses": [(ValueError, 1)]}, "must be a class of exception"),
        ({"refuses": [KeyboardInterrupt]}, "must be a class of exception"),
    ],
)
def test_a_wrong_declaration_is_named(keywords, message):
    with pytest.raises(UsageError, match=message):
        kernel("attention", **keywords)(lambda q, k, v: None)


def test_a_rank_that_is_stopped_leaves_no_build_lock(run):
    (failure,) = run("builds", case()).failures
    assert "ValueError" in failure.message and Path("was-locked").exists() and not Path("build.lock").exists()


def test_a_lock_that_someone_else_has_taken_since_stays(monkeypatch):
    monkeypatch.setattr(FileBaton, "try_acquire", FileBaton.try_acquire)  # to be restored
    (locks := BuildLocks()).watch()
    Path("theirs").touch()
    baton = FileBaton("lock")
    assert baton.try_acquire() and not FileBaton("theirs").try_acquire()
    baton.release()
    Path("theirs").rename("lock")
    locks.remove_held()
    locks.close()
    assert Path("lock").exists()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("zero_lse", "partial results are merged without their lse"),
        pytest.param("base_two", "lse in base 2 is merged with exp", marks=pytest.mark.slow),
        pytest.param("no_scores", "(?!.*merge)", marks=pytest.mark.slow),
    ],
)
def test_a_wrong_merge_is_named(run, name, cause):
    (failure,) = run(name, case()).failures
    assert re.match(cause, failure.cause or "")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rounded_lse", "rounded_scores"])
def test_a_rounded_lse_is_told_from_rounded_scores(run, name):
    report = run(name, ranks=2, cases=10)
    assert report.verdict == "imprecise" and (report.rounds == ["lse"]) == (name == "rounded_lse")


def test_the_report_says_that_a_stand_in_ran(run):
    report = run("on_a_stand_in", case(1, dtype="float16"))
    assert report.verdict == "pass" and any("stand-in ran in place of flash_attn" in x for x in report.notes)
