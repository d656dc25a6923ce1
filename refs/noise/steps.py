"""Runs a plain PyTorch function in float64, and tells an `Arithmetic` what kind of step each of its calls is."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from .arithmetic import Arithmetic, is_float


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Any step that is not listed here is taken apart into listed ones, so that the cancellation inside it shows.
# These only move or choose values, or make new tensors.
_EXACT = _names("""
    _unsafe_index abs amax amin cat clamp clamp_max clamp_min clone constant_pad_nd copy diag_embed
    diagonal_backward embedding empty_like fill flip full_like gather index index_copy index_select isinf isnan
    masked_fill max maximum min minimum neg new_empty new_empty_strided new_full new_ones new_zeros ones_like relu
    repeat roll scatter select_backward select_scatter slice_backward slice_scatter stack tril triu where zero
    zeros_like _to_copy
""")
_ELEMENTWISE = _names("""
    add sub rsub mul div reciprocal pow sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sigmoid tanh erf erfc sin cos tan
    asin acos atan sinh cosh asinh
""")
_PRODUCTS = _names("mm bmm mv dot")
_SUMS = _names("sum cumsum")
_SCATTERED_SUMS = _names("index_add scatter_add index_put _index_put_impl _unsafe_index_put")
_JUMPS = _names("eq ne ge gt le lt sign sgn floor ceil round trunc")
_BY_POSITION = _names("argmax argmin argsort cummax cummin kthvalue median mode sort topk")
_TO_PYTHON = _names("_local_scalar_dense equal masked_select nonzero")


class UnfitFunction(ValueError):
    """The function cannot serve as a reference, as when a step's rounding is unknown. The message has the remedy."""


class Steps(TorchDispatchMode):
    """Every floating-point tensor made under this mode is float64, whatever dtype the function asks for.

    It follows which tensors depend on `inputs`. The others are tables, such as angles made from positions. What
    depends only on the inputs that are `in_float32` stays float32 in a kernel that holds its other steps in 16 bits.
    """

    def __init__(self, arithmetic: Arithmetic, inputs: Sequence[Tensor], in_float32: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.arithmetic = arithmetic
        self._data = {_storage(x) for x in inputs}
        self._narrow = self._data - {_storage(x) for x in in_float32}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if _is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if op is torch.ops.aten.view.dtype:
            raise UnfitFunction("it reads a tensor's bits as another dtype, but runs in float64; use arithmetic")
        if name == "lift_fresh":
            return _widened(args[0])
        if op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view":
            return op(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise UnfitFunction(f"it draws random numbers ({name}); pass them in as an input")
        operands = {_storage(x) for x in _tensors(args)}
        on_data, on_narrow = not operands.isdisjoint(self._data), not operands.isdisjoint(self._narrow)
        self.arithmetic.on_narrow_data = on_narrow
        if op._schema.is_mutable:
            result = args[0].copy_(self._step(_out_of_place(op), args, kwargs, on_data))
        else:
            result = self._step(op, args, kwargs, on_data)
        self.arithmetic.steps += 1
        self.arithmetic.elements += sum(x.numel() for x in _tensors([result]))
        made = [_storage(x) for x in _tensors([result])]
        self._data.update(made if on_data else ())
        self._narrow.update(made if on_narrow else ())
        return result

    def _is_data(self, x: Tensor) -> bool:
        return _storage(x) in self._data

    def _step(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], on_data: bool) -> Any:
        name, arithmetic, asked = op.overloadpacket.__name__, self.arithmetic, kwargs.get("dtype")
        if on_data and not arithmetic.in_backward:
            self._refuse_hidden_branches(name, op, args, kwargs)
        args = [_widened(x) for x in args]
        if asked is not None and asked.is_floating_point:
            if asked.itemsize < 4 and name == "_to_copy" and is_float(args[0]):
                return arithmetic.cast(args[0].clone(), asked)
            kwargs = kwargs | {"dtype": torch.float64}
        call = functools.partial(op, **kwargs)

        if not any(x.is_floating_point() for x in _tensors(args)):
            result = _in_float64(op, args, kwargs)
            if name == "sum" and on_data and arithmetic.in_backward:
                return arithmetic.count_of_ties(result)
            return arithmetic.table(result) if is_float(result) and name in _ELEMENTWISE else result
        if name in _JUMPS or (name == "_to_copy" and asked is not None and not asked.is_floating_point):
            return arithmetic.jump(name, call, args) if on_data else call(*args)
        if name in _EXACT or name in _TO_PYTHON or (name in _BY_POSITION and not on_data):
            return call(*args)
        if "index_put" in name and not any(args[3:4]):  # an assignment: `accumulate` is off
            return call(*args)
        if name in _PRODUCTS:
            return arithmetic.product(call, *args)
        if name == "linalg_solve_triangular":
            return self._solve_triangular(*args, **kwargs)
        if name in _SUMS or name in _SCATTERED_SUMS:
            return arithmetic.sum(call, args, scattered=name in _SCATTERED_SUMS)
        if name == "mean":
            total = arithmetic.sum(lambda x: torch.sum(x, *args[1:], **kwargs), args[:1], scattered=False)
            return arithmetic.pointwise("div", torch.div, [total, args[0].numel() // total.numel()])
        if name in _ELEMENTWISE and on_data:
            own = self._narrow if arithmetic.on_narrow_data else self._data
            args = [arithmetic.cast_operand(x) if is_float(x) and _storage(x) not in own else x for x in args]
            return arithmetic.pointwise(name, call, args)
        if torch.Tag.pointwise in op.tags and not on_data:
            return arithmetic.table(result) if is_float(result := call(*args)) else result
        if name == "_softmax_backward_data":
            return self._softmax_backward(*args[:3])
        return self._taken_apart(op, args, kwargs)

    def _softmax_backward(self, grad: Tensor, p: Tensor, axis: int) -> Tensor:
        """A flash kernel takes the row's sum from its stored output, so the errors of `grad` do not cancel."""
        again = self.arithmetic.computed_again(grad)
        self._data.add(_storage(again))
        with self:
            return p * (grad - (p * again).sum(axis, keepdim=True))

    def _solve_triangular(
        self, a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
    ) -> Tensor:
        """Substitution solves exactly a system that is off by the errors of the product of `a` and the solution."""
        solve = functools.partial(torch.linalg.solve_triangular, upper=upper, left=left)
        a = a.triu(int(unitriangular)) if upper else a.tril(-int(unitriangular))
        a = a + unitriangular * torch.eye(a.shape[-1])
        factors = (a, solve(a, b)) if left else (solve(a, b), a)
        return solve(a, self.arithmetic.product(torch.matmul, *factors))

    def _taken_apart(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        parts = _OWN_PARTS.get(op.overloadpacket.__name__) or decomposition_table.get(op)
        if parts is None:
            raise UnfitFunction(
                f"the rounding of {op} is not known; write that step with elementwise calls, sums and matrix products"
            )
        with self:
            return parts(*args, **kwargs)

    def _refuse_hidden_branches(self, name: str, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Refuses the branches on values whose other side cannot be tried."""
        if name in _BY_POSITION or (name in ("max", "min") and op._overloadname == "dim"):
            raise UnfitFunction(
                f"{name} picks positions by value, and near a tie several are right; for the values use amax or amin"
            )
        if kwargs.get("rounding_mode") or kwargs.get("reduce"):
            raise UnfitFunction(f"{name} hides a branch on values; write it with torch.where or torch.floor")
        masks = [x for x in _tensors(args[1:]) if x.dtype == torch.bool and self._is_data(x)]
        if name in _TO_PYTHON or (name == "index" and masks):
            raise UnfitFunction(
                "values decide its control flow or a shape (`if tensor`, .item() or x[mask]); use torch.where"
            )


@functools.cache
def _is_composite(op: OpOverload) -> bool:
    """Tells whether torch itself defines `op` by other ops. Such ones arrive only from a step that is taken apart."""
    return op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)


def _storage(x: Tensor) -> StorageWeakRef:
    return StorageWeakRef(x.untyped_storage())


def _tensors(args: Sequence[Any]) -> list[Tensor]:
    return [x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg]) if isinstance(x, Tensor)]


def _widened(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return [_widened(entry) for entry in x]
    if not isinstance(x, Tensor):
        return x
    return x.to("cpu", torch.float64 if x.is_floating_point() else x.dtype)  # the function may close over GPU tensors


def _in_float64(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls an op that has no floating-point operand, and whose result would take torch's default dtype."""
    result = op(*args, **kwargs)
    if not is_float(result) or result.dtype == torch.float64:
        return result
    if any(argument.name == "dtype" for argument in op._schema.arguments):
        return op(*args, **kwargs | {"dtype": torch.float64})
    return op(*(x.double() if isinstance(x, Tensor) else x for x in args), **kwargs)


@functools.cache
def _out_of_place(op: OpOverload) -> OpOverload:
    name = op.overloadpacket.__name__
    packet = getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") else None
    for overload in (getattr(packet, each) for each in packet.overloads()) if packet else ():
        if _signature(overload) == _signature(op):
            return overload
    raise UnfitFunction(f"{op} writes into its argument; use the form that returns a new tensor")


def _signature(op: OpOverload) -> list[str]:
    return [str(argument.type) for argument in op._schema.arguments]


def _variance(x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    squares = (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim=keepdim)
    return squares / (x.numel() // squares.numel() - (1 if correction is None else correction))


def _variance_and_mean(x: Tensor, dim: Any = None, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return _variance(x, dim, **kwargs), x.mean(dim, keepdim=kwargs.get("keepdim", False))


def _log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    gap = (a - b).abs().masked_fill(a.isinf() & b.isinf(), 0)
    return a.maximum(b) + (-gap).exp().log1p()


def _log_sum_exp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    top = x.amax(dim, keepdim=True)
    top = top.masked_fill(top.isinf(), 0)
    total = (x - top).exp().sum(dim, keepdim=True).log() + top
    return total if keepdim else total.squeeze(tuple(dim))


# torch takes the first two apart into steps that are just as fused. For the others it imports its compiler.
_OWN_PARTS: dict[str, Callable[..., Any]] = {
    "var": _variance,
    "var_mean": _variance_and_mean,
    "logaddexp": _log_add_exp,
    "logsumexp": _log_sum_exp,
    "sigmoid_backward": lambda grad, y: grad * (y * (1 - y)),
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
}
