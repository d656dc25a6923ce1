"""A layer's module: building it, filling its parameters, and running it as a reference and as a kernel."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UsageError
from ..spec.signature import keywords_of
from ..spec.slot import Tensors

_SPREAD_OF_A_GAIN = 0.25  # round 1, so that a norm's weights differ and none is near zero


def parameter_values(name: str, shape: Sequence[int]) -> Tensor:
    """Values that depend on the name alone, and keep activations near 1."""
    x = torch.randn(list(shape), generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if len(shape) > 1:
        return x / math.sqrt(max(math.prod(shape[1:]), 1))
    return x * _SPREAD_OF_A_GAIN + (not name.endswith("bias"))


class Builder:
    """Builds a module once for each dtype, device, group and set of the options that the function names."""

    def __init__(self, function: Callable[..., nn.Module]) -> None:
        self.function, self.takes = function, keywords_of(function)
        self._built: dict[Any, nn.Module] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Builder, (self.function,)

    def module(self, dtype: torch.dtype, device: torch.device | str, keywords: Mapping[str, Any]) -> nn.Module:
        """`keywords` are the options, and `group` and `mesh`, which are None for the reference."""
        named = {name: keywords.get(name) for name in ("group", "mesh", *keywords) if name in self.takes}
        if (key := (dtype, str(device), *named.items())) not in self._built:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)  # for buffers that it draws
                module = self.function(**named)
            if not isinstance(module, nn.Module):
                raise UsageError(f"{self.function.__name__} must return an nn.Module, not a {type(module).__name__}")
            for name, parameter in module.to(device, dtype).named_parameters():
                parameter.detach().copy_(parameter_values(name, parameter.shape))
            self._built[key] = module
        return self._built[key]

    def for_forward(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The options that the function does not take, which go to the module's `forward`."""
        return {name: x for name, x in keywords.items() if name not in (*self.takes, "group", "mesh")}


def by_name(returned: Any, names: Sequence[str]) -> dict[str, Any]:
    """What a forward returned, as a dict."""
    if isinstance(returned, Mapping):
        return dict(returned)
    return dict(zip(names, returned if isinstance(returned, tuple | list) else [returned]))


def gradients(output: Tensor, grad_out: Tensor, sources: Tensors) -> Tensors:
    """Runs the backward as training does, so that hooks on the parameters run, and takes the `.grad` of `sources`."""
    for x in sources.values():
        x.grad = None
    output.backward(grad_out.to(output.dtype), retain_graph=True)
    return {f"d{name}": torch.zeros_like(x) if x.grad is None else x.grad.clone() for name, x in sources.items()}
