"""`torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch

from .events import Variant
from .watch import Watch, hook

_LIMITS = ("recompile_limit", "accumulated_recompile_limit")


@hook("torch._dynamo.convert_frame", "_compile")
def _trace(watch: Watch, original: Callable[..., Any], _: None, args: Any, kwargs: Any) -> Any:
    # Past its limits dynamo would quietly run the function uncompiled, and that is not the kernel under test.
    with watch.compiling(), torch._dynamo.config.patch(dict.fromkeys(_LIMITS, 10**6)):
        return original(*args, **kwargs)


@hook("torch._dynamo.output_graph", "OutputGraph.call_user_compiler")
def _compile(watch: Watch, original: Callable[..., Any], output: Any, args: Any, kwargs: Any) -> Any:
    graph, errors = args[0], torch._dynamo.exc
    identity, variant = graph.print_readable(False, include_stride=True), _variant(output, graph)
    # Equal graphs may be compiled for different guards, so a worker that waited for another would gain nothing.
    compiled = watch.compile(identity, lambda: original(*args, **kwargs), errors.ShortenTraceback, in_turn=False)

    def told(*inputs: Any) -> Any:
        if Watch.active:
            Watch.active.tell(variant)
        return compiled(*inputs)

    return told


def _variant(output: Any, graph: Any) -> Variant:
    """Leaves out the sizes that dynamo may yet make dynamic: when it does depends on a worker's earlier calls."""
    is_static = torch._dynamo.config.assume_static_by_default and not torch._dynamo.config.automatic_dynamic_shapes
    nodes = [(x, value) for x in graph.graph.nodes if isinstance(value := x.meta.get("example_value"), torch.Tensor)]
    parts = {}
    for node, x in ((node, x) for node, x in nodes if node.op == "placeholder"):
        parts[node.name] = f"{x.dtype} {x.requires_grad}"
        sizes = (n if is_static or (isinstance(n, int) and n < 2) else "any" for n in x.shape)
        parts |= {f"{node.name}[{axis}]": str(n) for axis, n in enumerate(sizes)}
    steps = {getattr(node.target, "__name__", str(node.target)) for node, _ in nodes if node.op.startswith("call")}
    parts["steps"] = " ".join(sorted(steps))
    return Variant(output.root_tx.f_code.co_name, tuple(sorted(parts.items())), on_disk=False)
