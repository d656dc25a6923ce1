"""The pass rule: errors are measured in units of expected rounding (z), element by element."""

import dataclasses
import math
import operator

import torch
from torch import Tensor

from ...fixtures.strides import bits
from ...refs import Estimate
from ..spec.mismatch import Mismatch

_LOG_ODDS = -math.log(1e-9)  # the nominal false-alarm rate of each of the two tests, per tensor
_AT_ONCE = 2**25  # elements


def z_limit(elements: int) -> float:
    """The |z| that any of so many normal errors exceeds at the nominal false-alarm rate, by the union bound."""
    return math.sqrt(2 * (_LOG_ODDS + math.log(2 * max(elements, 1))))


def z_scores(got: Tensor, expected: Estimate) -> Tensor:
    """Signed errors in sigmas; infinite where the result is NaN or infinite and may not be."""
    limit = z_limit(got.numel())
    if got.numel() <= _AT_ONCE:
        return _z_scores(got, expected, limit)
    z = torch.empty_like(expected.value, memory_format=torch.contiguous_format)
    for part in _parts(got.shape):
        z[part] = _z_scores(got[part], expected.map(operator.itemgetter(part)), limit)
    return z


def _parts(shape: torch.Size) -> list[tuple[slice, ...]]:
    """Cuts a shape into slices along its longest axis: at a million keys, a whole temporary is gigabytes."""
    if shape.numel() <= _AT_ONCE:
        return [()]
    axis = shape.index(max(shape))
    step = max(1, _AT_ONCE * shape[axis] // shape.numel())
    return [(*[slice(None)] * axis, slice(start, start + step)) for start in range(0, shape[axis], step)]


def _z_scores(got: Tensor, expected: Estimate, limit: float) -> Tensor:
    largest = torch.finfo(got.dtype).max
    got = got.to(expected.value.device).double()
    nearest = expected.value
    if expected.or_up_to is not None:
        nearest = got.clamp(nearest.minimum(expected.or_up_to), nearest.maximum(expected.or_up_to))
    z = (got - nearest) / expected.sigma
    if z.isfinite().all():
        return z
    overflows = expected.value * got.sign() + limit * expected.sigma > largest
    if expected.or_infinite is not None:
        overflows |= expected.or_infinite
    excused = (got == expected.value) | expected.sigma.isinf() | (got.isinf() & overflows)
    return torch.where(excused, 0, z.nan_to_num(math.inf, math.inf, -math.inf))


def excess(z: Tensor) -> tuple[float, float]:
    """The largest |z| and the root mean square of z, each over its limit. Above 1 is rejected."""
    if not z.numel():
        return 0.0, 0.0
    largest = torch.linalg.vector_norm(z, math.inf).item()
    if largest == 0 or largest == math.inf:
        return largest, 0.0
    mean_square = sum((z[part] / largest).square_().sum().item() for part in _parts(z.shape)) / z.numel() * largest**2
    rows = z.reshape(-1, z.shape[-1] if z.dim() > 1 else 1)
    freedom = effective_rank(rows / largest) ** 2 if mean_square > 0.5 else 1.0
    # Laurent and Massart's bound on the tail of a chi-square.
    mean_limit = 1 + 2 * math.sqrt(_LOG_ODDS / freedom) + 2 * _LOG_ODDS / freedom
    return largest / z_limit(z.numel()), math.sqrt(mean_square / mean_limit)


def effective_rank(errors: Tensor) -> float:
    """About how many independent rows a matrix has: 1 if all are multiples of one."""
    errors = errors if errors.shape[0] >= errors.shape[1] else errors.T
    errors = errors[:, :: -(-errors.shape[1] // 512)]
    return ((errors * errors).sum() ** 2 / ((errors.T @ errors) ** 2).sum().clamp(min=1e-300)).item() or 1.0


def compare_values(output: str, got: Tensor, expected: Estimate) -> Mismatch | None:
    """Applies the pass rule to one result."""
    if got.dtype == torch.float32 and expected.float32_sigma is not None:
        expected = dataclasses.replace(expected, sigma=expected.float32_sigma)
    z = z_scores(got, expected)
    by_largest, by_mean = excess(z)
    if max(by_largest, by_mean) <= 1:
        return None
    size = z.abs_()
    index = tuple(int(i) for i in torch.unravel_index(size.argmax(), size.shape)) if size.dim() else ()
    return Mismatch(
        output=output,
        excess=max(by_largest, by_mean),
        sigmas=(size[index] if by_largest > 1 else size.square().mean().sqrt()).item(),
        index=index,
        got=got[index].item(),
        expected=expected.value[index].item(),
        sigma=expected.sigma[index].item(),
        wrong=(size > z_limit(z.numel())).cpu() if by_largest > 1 else None,
        errors=size,
    )


def slope(observed: Tensor, expected: Estimate, direction: Tensor) -> float:
    """Weighted least squares for `observed` = slope * `direction`, over the elements that are finite."""
    x, y = direction.cpu() / expected.sigma.cpu(), observed / expected.sigma.cpu()
    usable = x.isfinite() & y.isfinite()
    return float((x * y)[usable].sum() / (x * x)[usable].sum())


def tells_from_zero(expected: Estimate) -> bool:
    """Whether a result of all zeros would be rejected."""
    value, limit = expected.value, z_limit(expected.value.numel())
    return any((value[part].abs() > limit * expected.sigma[part]).any() for part in _parts(value.shape))


def same_bits(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(bits(a), bits(b))
