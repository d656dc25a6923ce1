"""Three ways to carry out the steps of a function: exactly, with random roundings, and with branches tipped over."""

import math
import random
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .rounding import EXP, TILE, Rounding, drift

Call = Callable[..., Tensor]

# Variance of a float32 step, in roundings. A kernel may reorder steps, and a GPU's fast division is 2 ulps off at most.
_FLOAT32_STEP = 4
# A decision may go either way within this many sigmas of its threshold: the pass rule's smallest limit on |z|.
_REACH = 6.5
_TF32_BITS = -(1 << 13)  # TF32 drops 13 of float32's 23 bits of mantissa
_LEADING_BITS = -(1 << 7)  # 16 bits of mantissa: 6 more than float16 has
_ADDITIONS = ("add", "sub", "rsub")
_ARITHMETIC = (*_ADDITIONS, "mul", "div", "reciprocal")
_SCALE_THEIR_ARGUMENT = ("exp", "expm1", "sigmoid", "sin", "cos")  # by log2(e), or by 1 / (2 pi)
# The fast forms of these, such as log(1 + x) for log1p, have an absolute error too.
_ABSOLUTE_ERROR = ("sigmoid", "tanh", "erf", "log", "log2", "log1p", "expm1", "sin", "cos")


class Branch:
    """The operands of one step that jumps: their exact values, and their squared errors summed over samples."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.exact = {place: x.clone() for place, x in enumerate(args) if is_float(x)}
        self.squares = {place: torch.zeros_like(x) for place, x in self.exact.items()}
        self.samples = 0

    def record(self, args: Sequence[Any]) -> None:
        self.samples += 1
        for place, exact in self.exact.items():
            self.squares[place] += finite(args[place] - exact).square_()


class Arithmetic:
    """Exact steps. It lists the function's `branches`, which the subclasses meet again in the same order."""

    def __init__(self) -> None:
        self.in_backward = False
        self.on_narrow_data = True  # False during a step that depends on no 16-bit input
        self.branches: list[Branch] = []
        self.steps = 0
        self.elements = 0  # of all steps' results

    def pointwise(self, name: str, call: Call, args: Sequence[Any]) -> Tensor:
        return call(*args)

    def table(self, result: Tensor) -> Tensor:
        """Takes the result of an elementwise step that depends on no input."""
        return result

    def cast_operand(self, x: Tensor) -> Tensor:
        """Takes a table where it meets the data, or float32 data where it meets 16-bit data."""
        return x

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Takes a tensor that the function itself casts to a narrow dtype."""
        return x

    def product(self, call: Call, a: Tensor, b: Tensor) -> Tensor:
        return call(a, b)

    def sum(self, call: Call, args: Sequence[Any], scattered: bool) -> Tensor:
        """Adds up terms along axes or, if `scattered`, at given indices."""
        return call(*args)

    def jump(self, name: str, call: Call, args: Sequence[Any]) -> Tensor:
        """Carries out a comparison, or another step that is not continuous."""
        self.branches.append(Branch(args))
        return call(*args)

    def computed_again(self, x: Tensor) -> Tensor:
        """Takes a gradient that a kernel may reach a second time by another route, if it is a matrix product."""
        return x

    def count_of_ties(self, count: Tensor) -> Tensor:
        """Takes the number of elements among which a maximum's backward shares out its gradient."""
        return count


class RandomRounding(Arithmetic):
    """The errors of one imagined kernel for inputs of `dtype`.

    A value is rounded by a real cast, on a grid that is stretched at random for each step. So underflow is included,
    and equal or close values get equal or close errors, which add up in a sum as they do in a kernel.
    """

    def __init__(self, dtype: torch.dtype, rounding: Rounding, branches: Sequence[Branch], seed: int) -> None:
        super().__init__()
        self.dtype, self.rounding, self.random = dtype, rounding, random.Random(seed)
        # The two products of the latest backward of a matrix product: result, summed squared terms, number of terms.
        self._products: deque[tuple[Tensor, Tensor, int]] = deque(maxlen=2)
        self._branches = iter(branches)

    @property
    def narrow_steps(self) -> bool:
        return self.on_narrow_data and self.dtype != torch.float32 and "intermediates" in self.rounding

    def pointwise(self, name: str, call: Call, args: Sequence[Any]) -> Tensor:
        r = self.rounding
        # A kernel may multiply a bracket out, and then each operand is rounded by itself.
        if name in _ADDITIONS or name in _SCALE_THEIR_ARGUMENT:
            args = [self._stored(x) if is_float(x) else x for x in args]
        result = call(*args)
        if name not in _ARITHMETIC:
            variance = r.accumulator * EXP * (result.square() + (name in _ABSOLUTE_ERROR))
            if "coarse_exp" in r and name in ("exp", "exp2", "expm1", "sigmoid", "tanh"):
                variance += r.storage * result.square() + (r.tanh if name in ("sigmoid", "tanh", "expm1") else 0)
            result = self._with_error(result, variance)
        return self._stored(result)

    def table(self, result: Tensor) -> Tensor:
        """Tables stay float32 under every term, so that positions held in 16 bits are a fault."""
        return result + math.sqrt(EXP) * self._cast_error(result, torch.float32)

    def cast_operand(self, x: Tensor) -> Tensor:
        return x + self._error_if_inexact(x, self.dtype if self.narrow_steps else torch.float32)

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x + self._error_if_inexact(x, dtype)

    def product(self, call: Call, a: Tensor, b: Tensor) -> Tensor:
        a, b = self._factor(a), self._factor(b)
        terms, squares = a.shape[-1], call(a * a, b * b)
        result = self._accumulated(call(a, b), squares, terms, -(-terms // TILE))
        self._products.append((result, squares, terms))
        return result

    def computed_again(self, x: Tensor) -> Tensor:
        for result, squares, terms in self._products:
            if (x.data_ptr(), x.numel()) == (result.data_ptr(), result.numel()):
                variance = (self.rounding.operand + self.rounding.accumulator * terms) * squares
                return self._with_error(x, variance.as_strided(x.shape, x.stride()))
        return x

    def sum(self, call: Call, args: Sequence[Any], scattered: bool) -> Tensor:
        def applied(change: Call) -> Tensor:
            return call(*(change(x) if is_float(x) else x for x in args))

        terms = applied(torch.ones_like).abs()
        steps = terms if scattered else (terms / TILE).ceil()  # atomic additions round every time
        return self._accumulated(call(*args), applied(torch.square).abs(), terms, steps)

    def jump(self, name: str, call: Call, args: Sequence[Any]) -> Tensor:
        next(self._branches).record(args)
        # Either slope is right exactly at a kink, and a kernel that takes the other lets other errors through.
        takes_other_slope = self.in_backward and name in ("ge", "gt", "le", "lt") and self.random.random() < 0.5
        return call(*args) ^ (args[0] == args[1]) if takes_other_slope else call(*args)

    def _factor(self, x: Tensor) -> Tensor:
        """Rounds an operand of a matrix product. With narrow steps even an input may have been scaled first."""
        error = self._cast_error(x, self.dtype) if self.narrow_steps else self._error_if_inexact(x, self.dtype)
        if "tf32" in self.rounding:
            stretch = self._stretch()
            error += finite(_cut_to_tf32(x * stretch) / stretch - x) * (_cut_to_tf32(x) != x)
        return x + error

    def _accumulated(self, total: Tensor, squares: Tensor, terms: Tensor | int, steps: Tensor | int) -> Tensor:
        """Adds the error of a sum, which follows the size of its terms even where they cancel."""
        r, square = self.rounding, total.square()
        variance = r.accumulator * (terms * squares + drift(terms) * square)
        if self.narrow_steps:
            variance += r.storage * squares
        if "partials" in r:
            variance += r.storage * (squares + square) + r.underflow * r.ranks
        if "running" in r and (self.on_narrow_data or self.dtype == torch.float32):
            steps = steps + r.ranks - 1
            variance += r.storage * (steps * squares + drift(steps) * square) + r.underflow * drift(steps)
        return self._stored(self._with_error(total, variance))

    def _stored(self, x: Tensor) -> Tensor:
        """Rounds the result of a step."""
        if not self.narrow_steps:
            return self._cast_error(x, torch.float32).mul_(math.sqrt(_FLOAT32_STEP)).add_(x)
        rounded = self._cast_error(x, self.dtype).add_(x)
        if self.dtype == torch.float16:
            return rounded.where(x.abs() <= torch.finfo(self.dtype).max, x * math.inf)
        return rounded

    def _stretch(self) -> float:
        return 2 ** -self.random.random()

    def _cast_error(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        stretch = self._stretch()
        if dtype == torch.float32:
            return finite((x * stretch).float().double().div_(stretch).sub_(x))
        # From the leading bits alone, or it would undo the float32 errors that a kernel without this rounding keeps.
        leading = (x * stretch).float().view(torch.int32).bitwise_and_(_LEADING_BITS).view(torch.float32)
        return finite(leading.to(dtype) - leading).double().div_(stretch)

    def _error_if_inexact(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self._cast_error(x, dtype).mul_(x.to(dtype) != x)

    def _with_error(self, x: Tensor, variance: Tensor) -> Tensor:
        sigma = variance.sqrt()
        return finite(_scramble(x.abs() + sigma, self.random).mul_(sigma.copysign(x))).add_(x)


class TippedBranches(Arithmetic):
    """Exact steps, but the decisions that rounding could change are pushed up (1), down (-1) or at random (0).

    Samples alone would miss a decision that tips once in a thousand kernels, and its jump is no small error.
    """

    def __init__(self, step_variance: float, branches: Sequence[Branch], direction: int, seed: int) -> None:
        super().__init__()
        self.step_variance, self.direction, self.random = step_variance, direction, random.Random(seed)
        self._branches = iter(branches)

    def jump(self, name: str, call: Call, args: Sequence[Any]) -> Tensor:
        branch = next(self._branches)
        reach = {place: self._reach(branch, place) for place in branch.exact}
        if name in ("eq", "ne"):
            near = (args[0] - args[1]).abs() <= sum(reach.values())
            return call(*args) | near if name == "eq" else call(*args) & ~near
        moved = list(args)
        for place, distance in reach.items():
            side = self.direction or _scramble(args[place].abs() + distance, self.random).sign()
            moved[place] = args[place] + finite(distance * side) * (-1) ** place
        return call(*moved)

    def count_of_ties(self, count: Tensor) -> Tensor:
        """Upwards each of the tied elements gets the whole gradient, and otherwise its share."""
        return count.clamp(max=1) if self.direction > 0 else count

    def _reach(self, branch: Branch, place: int) -> Tensor:
        """How far an operand may be off. The threshold is rounded too, and exactly at a kink either slope is right."""
        variance = branch.squares[place] / branch.samples + self.step_variance * finite(branch.exact[place]).square()
        return _REACH * variance.sqrt() + (torch.finfo(torch.float64).tiny if self.in_backward else 0)


def is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0.0, 0.0, 0.0)


def _cut_to_tf32(x: Tensor) -> Tensor:
    return (x.float().view(torch.int32) & _TF32_BITS).view(torch.float32).double()


def _scramble(key: Tensor, source: random.Random) -> Tensor:
    """Returns uniform noise of variance 1, equal for equal keys and unrelated for those that float32 tells apart."""
    turns = key.log().mul_(2**24 * (1 + source.random())).add_(source.random())
    return (turns - turns.round()).mul_(math.sqrt(12))
