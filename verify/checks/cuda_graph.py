"""A forward that is captured once must be right when it is replayed on other contents and lengths."""

from collections.abc import Callable, Sequence

import torch

from ...fixtures import Case
from ..accelerator import kind_of
from ..errors import CallFailed
from ..numerics.oracle import Oracle
from ..spec.slot import Tensors
from ..worker.call import Call, Setup
from ..worker.state import Worker
from . import history, values
from .check import Check, NotRun
from .finding import Finding
from .trial import Trial

_MOST_REPLAYS = 3
_NOT_CAPTURED = (
    "it cannot be captured. A captured call must not wait for the device: look for .item(), .tolist(), .cpu(), a "
    "branch on a tensor, or a shape that depends on values, as with nonzero() or a boolean index"
)
_STALE = (
    "a plain call is right and a replay is not: a replay repeats no host code, so whatever that worked out or reset "
    "(a plan, a length, a workspace) stays as it was at the capture"
)


def _captured(call: Call) -> Callable[[], object]:
    """Warms the kernel up on a side stream, and captures it there."""
    stream, graph = torch.cuda.Stream(call.worker.device), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call.forward()
    try:
        with torch.cuda.graph(graph, stream=stream):
            call.forward()
    except Exception as error:  # ending a broken capture raises too, and hides what broke it
        raise error.__context__ or error from None
    return graph.replay


def _traced(call: Call) -> Callable[[], object]:
    """The nearest that a CPU has: the operators of one call, run again without the Python between them."""
    from torch.fx.experimental.proxy_tensor import make_fx

    call.forward()
    tensors = list(call.tensors.values())
    graph = make_fx(lambda *_: dict(call.forward().outputs))(*tensors)
    return lambda: call.outputs.update(graph(*tensors))


def replayed(worker: Worker, case: Case, others: Sequence[Case]) -> list[Tensors]:
    """The results of a replay on the captured case, and then on each of the others."""
    with worker.context():
        call = Call(worker, case, Setup(needs_grad=()))
        # As in an engine, the numbers that the host passes are bounds that hold for every replay.
        for name, get in worker.declaration.op.on_request.items():
            call.requested[name] = max(get(worker.inputs(x)) for x in (case, *others))
        replay, results = (_captured if worker.device.type == "cuda" else _traced)(call), []
        for contents in (case, *others):
            call.refill(contents)
            with worker.calling():
                replay()
            results.append(call.results())
    return results


def _same_shapes(trial: Trial) -> list[Oracle]:
    """Siblings that fit into the very tensors of the case, with the same options."""
    case, shapes = trial.case, {name: x.shape for name, x in trial.oracle.inputs.items()}
    alike = (x for x in trial.siblings() if (x.dtype, x.options) == (case.dtype, case.options))
    by_lengths = {str(other.documents): other for other in alike}
    oracles = map(trial.runner.oracle, by_lengths.values())
    return [x for x in oracles if {name: y.shape for name, y in x.inputs.items()} == shapes][:_MOST_REPLAYS]


def run(trial: Trial) -> Finding | None:
    on_a_gpu, others = trial.runner.executor.device != "cpu", _same_shapes(trial)
    needs_a_gpu = "a real capture needs a GPU"
    if not others:
        raise NotRun("no other contents fit the same tensors")
    try:
        ((same, *changed),) = trial.ask(replayed, others=[x.case for x in others], may_compile=True)
    except CallFailed as error:
        if not on_a_gpu:
            raise NotRun(f"{needs_a_gpu}, and its operators could not be traced on the CPU") from error
        trial.runner.executor.restart()  # a broken capture leaves torch's generator and allocator in that state
        cause = _NOT_CAPTURED if "captur" in str(error).lower() else ""
        failed = Finding.of_failed_call("cuda_graph", trial.case, error, when="in a CUDA graph", cause=cause)
        return _plainly_wrong(trial, others) or failed
    graph = "a CUDA graph" if on_a_gpu else "the traced operators, which stand in for a CUDA graph on the CPU,"
    if finding := trial.judge("cuda_graph", same, when=f"when {graph} ran again on the same inputs", cause=_STALE):
        if on_a_gpu:
            return finding
        raise NotRun(f"{needs_a_gpu}, and its work on the CPU is not all in torch's operators")
    for other, results in zip(others, changed):
        lengths = [
            f"{size} to {list(x)}" for size, x in other.case.documents.items() if x != trial.case.documents[size]
        ]
        when = f"when {graph} ran again after the inputs were changed in place"
        when += f" ({', '.join(lengths)})" if lengths else ""
        if finding := trial.judge("cuda_graph", results, other, when=when, cause=_STALE):
            return _plainly_wrong(trial, [other]) or finding
    if on_a_gpu:
        return None
    raise NotRun(f"{needs_a_gpu}; replaying its operators on the CPU showed no fault")


def _plainly_wrong(trial: Trial, others: Sequence[Oracle]) -> Finding | None:
    """What is wrong in a plain call on the other contents, for which the graph is not to blame."""
    for other in others:
        try:
            if finding := values.run(trial.on(other.case)):
                return finding
        except CallFailed as error:
            return Finding.of_failed_call("values", other.case, error)
    return None


def why_not(trial: Trial) -> str | None:
    if trial.declaration.partition is not None:
        return "collectives are not captured"
    if (kind := kind_of(trial.runner.executor.device)) not in ("cpu", "cuda"):
        return f"{kind} has no CUDA graphs"
    if option := trial.op.random_option(trial.case):
        return f"under {option}, a replay draws another pattern"
    return history.why_not(trial)


CHECK = Check(
    "cuda_graph",
    "the forward is captured once, and replayed on other contents and lengths (if promised)",
    run,
    why_not,
    takes_turns=True,
    is_promise=True,
)
