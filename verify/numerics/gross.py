"""Gross errors: those about as large as the result itself.

On extreme inputs a rounding term can widen sigma past the value, and the pass rule then accepts anything. These tests
look at the form of such an error. Each takes the `tight` reference, which allows no term at all.
"""

import torch
from torch import Tensor

from ...refs import Estimate
from ..spec.slot import Tensors
from .compare import effective_rank, z_limit
from .oracle import Oracle
from .precision import ALL, NONE

_GROSS = 0.2  # of a row's norm; 16-bit scores reach that only on logits past about 30
_VANISHED = 1e-3  # of a row's norm; scores of 250 in bfloat16 move a weight by up to e^4, which is 1 in 55
_CLEAR_OF_UNDERFLOW = 1024  # smallest normal numbers: below that, a sum of terms that each underflow may be zero
_FEWEST_ELEMENTS = 6  # of a row that must differ from zero, so that no chance cancellation accounts for it
_FEWEST_ROWS = 24  # as many as `standing_out` needs for its peers
_LEAST_RANK, _FEWEST_LOGARITHMS = 3, 6  # past what a few repeated tokens give
_WOULD_SHOW = 4  # times the tight sigma
_OUT_OF_PROPORTION = 10


def _rows(oracle: Oracle, name: str, x: Tensor) -> Tensor:
    """A result as `[rows, channels]` in float64. One without channels has a row for each element."""
    has_channels = x.dim() > 0 and oracle.op.slot(name).axes[-1] not in oracle.op.token_axes
    return x.to(oracle.device).double().reshape(-1, x.shape[-1] if has_channels else 1)


def _parts(oracle: Oracle, name: str, results: Tensors, expected: dict[str, Estimate]) -> tuple[Tensor, Tensor, Tensor]:
    """The rows of a result, of its right value and of its sigma. Elements that have no one right value are zeroed."""
    estimate = expected[name]
    got, value, sigma = (_rows(oracle, name, x) for x in (results[name], estimate.value, estimate.sigma))
    fixed = sigma.isfinite() & got.isfinite()
    if estimate.or_up_to is not None:
        fixed &= _rows(oracle, name, estimate.or_up_to) == value
    return got.where(fixed, 0), value.where(fixed, 0), sigma.where(fixed, 0)


def _sized(oracle: Oracle, results: Tensors) -> list[str]:
    """The results whose size means something: a logarithm's does not."""
    return [x for x in oracle.op.numeric(results) if not oracle.op.slot(x).logarithm and results[x].numel()]


def _that_cannot_vanish(oracle: Oracle, results: Tensors) -> list[str]:
    return [name for name in _sized(oracle, results) if name in oracle.op.cannot_vanish(oracle.case)]


def may_hide_errors(oracle: Oracle, results: Tensors, loose: dict[str, Estimate]) -> bool:
    """Whether a result that passes under `loose` is far off in a row, or by a factor. It needs no other reference."""
    for name in _sized(oracle, results):
        got, value, sigma = _parts(oracle, name, results, loose)
        size = value.norm(dim=1)
        matters = size > _VANISHED * sigma.norm(dim=1)  # or else it is what remains of a cancellation
        if (matters & ((got - value).norm(dim=1) > _GROSS * size)).any():
            return True
        if matters.any() and abs((got * value).sum() / size.square().sum() - 1) > _GROSS / 4:
            return True
    return False


def gross_rows(tight: Oracle, results: Tensors) -> dict[str, Tensor]:
    """By result, the rows that are off by a good part of their size, and far past the tight limit."""
    found = {}
    for name in _that_cannot_vanish(tight, results):
        got, value, sigma = _parts(tight, name, results, tight.expected(NONE))
        error = (got - value).norm(dim=1)
        rows = (error > _GROSS * value.norm(dim=1)) & (error > 2 * z_limit(got.numel()) * sigma.norm(dim=1))
        if (rows := rows & _clear_of_underflow(tight, value).any(1)).any():
            found[name] = rows
    return found


def without_rows(result: Tensor, rows: Tensor) -> Tensor:
    """A copy of a result with NaN in `rows`, which the tests here then leave out."""
    return result.reshape(len(rows), -1).masked_fill(rows.to(result.device)[:, None], torch.nan).view(result.shape)


def lost_to_length(oracle: Oracle, results: Tensors) -> list[str]:
    """The results that are far off in most rows, where only the term that grows with a sum's length allows that."""
    tight, others = oracle.without_rounds(), (ALL | oracle.declaration.rounds) - {"running"}
    most = [name for name, rows in gross_rows(tight, results).items() if 2 * rows.sum() > len(rows)]
    beyond = tight.mismatches(results, tight.compute(others)) if most else []
    return [found.output for found in beyond if found.output in most]


def _clear_of_underflow(oracle: Oracle, value: Tensor) -> Tensor:
    return value.abs() > _CLEAR_OF_UNDERFLOW * torch.finfo(oracle.case.torch_dtype).smallest_normal


def with_zeroed_rows(tight: Oracle, results: Tensors) -> list[str]:
    """The results that have rows of zeros, or nearly so, where the right ones clearly are not.

    A row of a gradient can be one rounded difference times a vector, so there it takes many rows that are unlike.
    """
    found = []
    for name in _that_cannot_vanish(tight, results):
        got, value, sigma = _parts(tight, name, results, tight.expected(NONE))
        clear = (value.abs() > z_limit(got.numel()) * sigma) & _clear_of_underflow(tight, value)
        informative = clear.sum(1) >= _FEWEST_ELEMENTS
        zeroed = informative & (got.norm(dim=1) <= _VANISHED * value.norm(dim=1))
        if not zeroed.any():
            continue
        unlike = effective_rank(torch.nn.functional.normalize(value[zeroed], dim=1, eps=1e-300)) >= _LEAST_RANK
        if name in tight.op.outputs or (unlike and 10 * zeroed.sum() >= informative.sum()):
            found.append(name)
    return found


def tokens_are_unlike(tight: Oracle) -> bool:
    """Whether the tokens differ enough that no one rounding error can be common to them all."""
    op, expected = tight.op, tight.expected(NONE)
    axes = [axis for axis, size in enumerate(op.slot(op.main_output).axes) if size in op.token_axes]
    if not axes or op.main_output not in expected:
        return False
    tokens = expected[op.main_output].value.movedim(axes[0], 0)
    if effective_rank(torch.nn.functional.normalize(tokens.reshape(len(tokens), -1), dim=1)) < _LEAST_RANK:
        return False
    # Rows with one logarithm share the factor that rounding it gives. Steps of 2% are beyond the tight limit.
    logarithms = (expected[name].value for name, slot in op.outputs.items() if slot.logarithm)
    return all(len((x / 0.02).round().unique()) >= _FEWEST_LOGARITHMS for x in logarithms)


def is_out_of_proportion(
    suspect: tuple[Oracle, Tensors], other: tuple[Oracle, Tensors], terms: frozenset[str], gross: dict[str, Tensor]
) -> bool:
    """Whether the `gross` rows of `suspect` use up far more of what `terms` allow than the `other` results do.

    Real rounding uses about the same share on any values. False unless it would have shown in many of the other rows.
    """
    for name, rows in gross.items():
        got, value, sigma = _parts(suspect[0], name, suspect[1], suspect[0].expected(terms))
        share = ((got - value).norm(dim=1) / sigma.norm(dim=1))[rows].median()
        got, value, sigma = _parts(other[0], name, other[1], other[0].expected(terms))
        tight_sigma = _parts(other[0], name, other[1], other[0].without_rounds().expected(NONE))[2]
        would_show = sigma.norm(dim=1) > _WOULD_SHOW * tight_sigma.norm(dim=1)
        shares = ((got - value).norm(dim=1) / sigma.norm(dim=1))[would_show]
        if len(shares) >= _FEWEST_ROWS and share > _OUT_OF_PROPORTION * shares.quantile(0.9):
            return True
    return False
