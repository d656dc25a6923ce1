"""The noise model must hold correct kernels where it is hardest to, and stay tight where it is easy to loosen."""

import pytest
import torch

from kernvet import refs
from kernvet.kernels import styles
from kernvet.kernels.tiled import Problem, Tiled
from kernvet.verify.numerics.compare import compare_values, tells_from_zero


def rejected(kernel, q, k, v, grad, rounds=(), **options):
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    out, lse = kernel(Problem(*leaves, scale=q.shape[-1] ** -0.5, **options))
    results = dict(zip(("out", "lse", "dq", "dk", "dv"), (out.detach(), lse, *torch.autograd.grad(out, leaves, grad))))
    expected = refs.attention(q, k, v, grad_out=grad, rounds=rounds, **options)
    return [name for name, x in results.items() if compare_values(name, x, expected[name])]


def randn(*shapes, dtype=torch.bfloat16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("flatness", [3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4])
def test_keys_that_are_the_values_under_nearly_flat_scores(dtype, flatness):
    q, k, grad = randn((1, 16, 2, 16), (1, 8192, 1, 16), (1, 16, 2, 16), dtype=dtype)
    assert not rejected(Tiled(), q * flatness, k, k, grad)


def test_a_constant_incoming_gradient_does_not_loosen_dk():
    q, k, v, grad = randn(*[(1, 1024, 1, 32)] * 4)
    usual, constant = (refs.attention(q, k, v, grad_out=x)["dk"] for x in (grad, torch.ones_like(grad)))
    assert constant.sigma.mean() / constant.value.abs().mean() < 2 * usual.sigma.mean() / usual.value.abs().mean()


@pytest.mark.parametrize(
    ("style", "term", "dtype"),
    [
        (styles.Tf32, "tf32", torch.float32),
        (styles.NarrowScores, "scores", torch.bfloat16),
        (styles.NarrowLse, "lse", torch.float16),
        (styles.NarrowAccumulator, "running", torch.bfloat16),
        (styles.ScaledQ, "scaled_q", torch.bfloat16),
        (styles.CoarseExp, "coarse_exp", torch.float16),
    ],
)
def test_each_term_is_needed_by_its_style_and_enough_for_it(style, term, dtype):
    tensors = randn((1, 64, 2, 24), (1, 1500, 2, 24), (1, 1500, 2, 24), (1, 64, 2, 24), dtype=dtype)
    window = (3, 0) if term == "coarse_exp" else None  # over many keys its error averages out
    assert not rejected(Tiled(), *tensors, window=window)
    assert rejected(style(), *tensors, window=window)
    assert not rejected(style(), *tensors, rounds=[term], window=window)


class ThreeTf32Products(Tiled):
    """Multiplies float32 as torch's efficient attention does on a GPU."""

    @staticmethod
    def product(a, b):
        high_a, high_b = (styles.tf32_matmul(x, torch.eye(x.shape[-1])) for x in (a, b))
        return styles.tf32_matmul(a - high_a, b) + styles.tf32_matmul(a, b - high_b) + high_a @ high_b


def test_float32_as_three_tf32_products_of_one_channel():
    q, k, v, grad = randn(*[(1, 2, 64, 1)] * 4, dtype=torch.float32)
    q, k = (torch.full_like(x, size * (1 + 2**-10 - 2**-20)) for x, size in ((q, 8), (k, 4)))
    assert not rejected(ThreeTf32Products(), q, k, v, grad)


def test_results_drowned_in_noise_cannot_be_told_from_zero():
    q, k, v = randn(*[(1, 8, 1, 8)] * 3, dtype=torch.float16)
    assert tells_from_zero(refs.attention(q, k, v)["out"])
    assert not tells_from_zero(refs.attention(q, k, v, sinks=torch.tensor([60.0]))["out"])


def test_heads_that_share_a_gradient_under_nearly_flat_scores():
    q, k, v, grad = randn((1, 17, 64, 32), (1, 25, 1, 32), (1, 25, 1, 32), (1, 17, 1, 32))
    assert not rejected(Tiled(), q * 1e-4, k, v, grad.expand_as(q), causal=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_partial_results_that_cancel_between_ranks_whose_heads_share_a_gradient(dtype):
    q, k, v, grad = randn((64, 4, 128, 32), (64, 4, 1, 32), (64, 4, 1, 32), (64, 4, 1, 32), dtype=dtype)
    grad = grad.expand_as(q)
    parts = (refs.attention(q[:, [n]], k, v, grad_out=grad[:, [n]])["dv"].value for n in range(4))
    dv = sum(part.to(dtype).float() for part in parts).to(dtype)
    assert not compare_values("dv", dv, refs.attention(q, k, v, grad_out=grad, rounds=["partials"], ranks=4)["dv"])


def test_heads_with_gradients_of_their_own_leave_the_limit_of_partial_results_as_on_one_rank():
    q, k, v, grad = randn((1, 64, 16, 32), (1, 64, 1, 32), (1, 64, 1, 32), (1, 64, 16, 32))
    one, four = (refs.attention(q, k, v, grad_out=grad, rounds=["partials"], ranks=n) for n in (1, 4))
    assert all((four[name].sigma / one[name].sigma).max() < 1.15 for name in ("dk", "dv"))
