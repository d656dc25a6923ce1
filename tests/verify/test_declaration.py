import pytest
import torch

from kernvet.verify import KernelFault, Unsupported, UsageError, check, kernel


def plain(q, k, v): ...


@pytest.mark.parametrize(
    ("op", "keywords", "function", "message"),
    [
        ("atention", {}, plain, "unknown op 'atention'. Did you mean 'attention'"),
        ("attention", {"dtype": ["float16"]}, plain, "Did you mean 'dtypes'"),
        ("attention", {"dtypes": ["bf16"]}, plain, "unknown dtype 'bf16'.*bfloat16"),
        ("attention", {"dtypes": []}, plain, "dtypes is empty"),
        ("attention", {"layout": "hbsd"}, plain, "Known: bshd, bhsd, sbhd"),
        ("attention", {"causal_align": "left"}, plain, "Known: bottom_right, top_left"),
        ("attention", {"lse_bas": "2"}, plain, "Did you mean 'lse_base'"),
        ("swiglu", {"empty_index": 0}, lambda x: x, "unknown empty_index 0"),
        ("attention", {"sizes": {"seq_len": [4]}}, plain, "unknown size of attention 'seq_len'"),
        ("attention", {"sizes": {"heads": [0]}}, plain, "positive integers"),
        ("attention", {"options": {"window": [4]}}, plain, r"\(left, right\)"),
        ("attention", {"options": {"causal": [True, False]}}, plain, "has no parameter causal"),
        ("attention", {"rounds": ["score"]}, plain, "Did you mean 'scores'"),
        ("attention", {"skip": {"stride": "why"}}, plain, "Did you mean 'strides'"),
        ("attention", {"skip": {"strides": ""}}, plain, "needs a reason"),
        ("attention", {"known": [("values", "why")]}, plain, "each entry of known"),
        ("attention", {"deterministic": ["grad_q"]}, plain, "Known: out, lse, dq"),
        ("attention", {"known": lambda c: True}, plain, "each entry of known"),
        ("attention", {"context": torch.no_grad()}, plain, "not the manager itself"),
        ("attention", {"backward": lambda grad, q, k, v: {}}, plain, "backward cannot be called as"),
        ("attention", {"where": True}, plain, "must be a function"),
        ("attention", {"partition": "zigzag"}, plain, "names neither group nor mesh"),
        ("attention", {}, lambda q, k, v, *, group: q, "how tokens are split"),
        ("attention", {}, lambda q, k, v, **options: q, r"\*\*options.*scale, causal, window"),
        ("attention", {}, lambda q, k, v, *, is_causal: q, "'is_causal'. Did you mean 'causal'"),
        ("attention", {}, lambda q, k, scale: q, "must take 3 tensors by position"),
        ("varlen_attention", {}, plain, "must take 5 tensors"),
    ],
)
def test_a_wrong_declaration_names_its_cause(op, keywords, function, message):
    with pytest.raises(UsageError, match=message):
        kernel(op, **keywords)(function)


def test_the_function_stays_callable_and_can_be_declared_twice():
    def add(q, k, v, *, causal=False):
        """Its own words."""
        return q + k + v

    first, second = kernel("attention")(add), kernel("attention", dtypes=[torch.float16])(add)
    assert first(1, 2, v=3) == second(1, 2, 3) == 6
    assert (first.__name__, first.__doc__) == ("add", "Its own words.")
    assert len(first.__kernvet__.dtypes) == 3


def test_a_convention_of_another_op_is_accepted_and_said_to_have_no_effect():
    @kernel("swiglu", dtypes=["float32"], causal_align="top_left", lse_base=2)
    def plain_swiglu(x):
        gate, up = x.chunk(2, -1)
        return torch.nn.functional.silu(gate) * up

    report = check(plain_swiglu, cases=0, device="cpu")
    assert "lse_base" not in plain_swiglu.__kernvet__.conventions and report.verdict == "pass"
    assert "swiglu has no such convention: causal_align, lse_base" in str(report)


def test_errors_in_a_declarations_functions_are_not_the_kernels(small):
    with pytest.raises(UsageError, match=r"where raised AttributeError.*'seq_len'; it has dtype, batch"):
        check(kernel("attention", where=lambda c: c.seq_len > 1, **small)(plain))
    with pytest.raises(UsageError, match="is not declared as a kernel"):
        check(plain)


def test_an_option_that_is_off_gets_its_default_and_unknown_parameters_are_listed(small, attend):
    @kernel("attention", options={"window": [None]}, **small)
    def defaults(q, k, v, window=(-1, -1), block=64):
        if (window, block) != ((-1, -1), 64):
            raise ValueError(window)
        return {"out": attend(q, k, v)[0], "_workspace": None}

    report = check(defaults, cases=3)
    assert report.verdict == "pass" and "kernvet does not know them: block" in str(report)


def test_layout_and_the_base_of_lse_are_translated(small, attend):
    def sequence_first(q, k, v):
        out, lse = attend(*(x.transpose(0, 1) for x in (q, k, v)))
        return out.transpose(0, 1), lse * 1.4426950408889634

    assert check(kernel("attention", layout="sbhd", lse_base="2", **small)(sequence_first), cases=3).verdict == "pass"
    with pytest.raises(KernelFault, match='declare: lse_base="2"'):
        check(kernel("attention", layout="sbhd", **small)(sequence_first), exitfirst=True)


def test_a_raw_pair_with_a_context_and_empty(small, attend):
    import contextlib

    state = []

    @contextlib.contextmanager
    def context():
        state.append("entered")
        yield
        state.pop()

    def forward(q, k, v, *, scale, empty):
        return {"out": empty((*q.shape[:3], v.shape[3]), q.dtype).copy_(attend(q, k, v, scale)[0]), "_token": 7}

    def backward(grad_out, outputs, q, k, v, *, scale):
        if outputs["_token"] != 7 or not state:
            raise ValueError("not the forward's outputs, or outside the context")
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in (q, k, v)]
            return dict(zip(("dq", "dk", "dv"), torch.autograd.grad(attend(*leaves, scale)[0], leaves, grad_out)))

    def forgetful(*args, scale):
        return {name: x for name, x in backward(*args, scale=scale).items() if name != "dk"}

    assert check(kernel("attention", backward=backward, context=context, **small)(forward), cases=5).verdict == "pass"
    with pytest.raises(KernelFault, match="dk is missing"):
        check(kernel("attention", backward=forgetful, context=context, **small)(forward), exitfirst=True)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda out, lse: out.transpose(1, 2), r"out has shape .* = \[batch, q_len, heads, value_dim\].*another order"),
        (lambda out, lse: (out, lse[..., None]), "lse has shape"),
        (lambda out, lse: out.double(), "out has dtype torch.float64, expected torch.float32"),
        (lambda out, lse: None, "returned no out"),
        (lambda out, lse: (out, lse, lse), "returned 3 values"),
        (lambda out, lse: {"output": out}, "returned the key 'output'"),
        (lambda out, lse: out.detach(), "declare backward=False"),
    ],
)
def test_a_wrong_return_value_names_its_cause(small, attend, spoil, message):
    with pytest.raises(KernelFault, match=message):
        check(kernel("attention", **small)(lambda q, k, v: spoil(*attend(q, k, v))), exitfirst=True)


def test_refusals_are_counted_and_never_pass(small, attend):
    def picky(q, k, v):
        if q.shape[2] != k.shape[2]:
            raise Unsupported("no GQA")
        return attend(q, k, v)

    def unwilling(q, k, v):
        raise Unsupported("never")

    report = check(kernel("attention", **small)(picky), cases=10)
    assert report.verdict == "pass" and report.refused["no GQA"] > 0 and "no GQA" in str(report)
    with pytest.raises(UsageError, match="refused every case"):
        check(kernel("attention", **small)(unwilling), cases=3)
    nowhere = check(kernel("attention", where=lambda c: False, **small)(picky), cases=3, raises=False)
    assert (nowhere.verdict, nowhere.cases) == ("skipped", 0)


def test_a_kernel_for_another_device_is_skipped_with_the_reason():
    with pytest.warns(UserWarning, match="it runs on cuda"):
        assert check(kernel("attention", devices=["cuda"])(plain), device="cpu").verdict == "skipped"


def test_a_kernel_whose_package_is_missing_is_skipped(attend):
    declared = kernel("attention", requires=["torch", "no_such_package"])(lambda q, k, v: attend(q, k, v))
    report = check(declared, raises=False)
    assert (report.verdict, report.skipped) == ("skipped", "it needs no_such_package, which is not installed")
