"""Runs a declaration before it is advised, and says what it does not do."""

import dataclasses
from collections.abc import Sequence

from ...fixtures import Case
from ...fixtures.strides import stride_kinds
from ..checks.finding import Finding
from ..spec.amendment import advised_keywords
from ..spec.declaration import Declaration
from .diagnosis.samples import small_cases
from .shrink import Shrinker, signature

_HIDES = "that only hides the failing cases, and mends nothing"
_STRONGER = {'contiguous="last"': "contiguous=True"}  # what to try if the first does not do
_OTHER_CASES = 16


def with_tried_advice(shrinker: Shrinker, finding: Finding, first: Case) -> Finding:
    """`finding` with its declaration only if the kernel, declared so, no longer fails in this way."""
    advice = finding.declaration if shrinker.runner.has_kernel else ""
    while advice and not _helps(shrinker, finding, advice, [finding.case, first]):
        advice = _STRONGER.get(advice, "")
    return dataclasses.replace(finding, declaration=advice)


def _helps(shrinker: Shrinker, finding: Finding, advice: str, failing: Sequence[Case]) -> bool:
    """Tries the `failing` cases; and where the advice keeps those out, others that it lets in."""
    runner, family = shrinker.runner.amended(advice), shrinker.op.family
    space = runner.declaration.space(shrinker.space.ranks, unusual=shrinker.space.unusual, work=shrinker.space.work)
    cases = [case.replace(strides={}) for case in dict.fromkeys(failing) if family.admits(space, case)]
    if finding.check == "strides":  # the same tensors with each layout that is still allowed
        strided = finding.case.strides
        cases += [finding.case.replace(strides=dict.fromkeys(strided, kind)) for kind in stride_kinds(space)]
    elif not cases or _hides(shrinker.runner.declaration, advice):
        cases += small_cases(shrinker.op, space, _OTHER_CASES)
    found = (Shrinker(runner, space).attempt(case, finding.check, fresh=False) for case in cases)
    return bool(cases) and not any(x and signature(x) == signature(finding) for x in found)


def caution(declaration: Declaration, advice: str) -> str:
    """What to know before pasting `advice` into `declaration`; empty if nothing."""
    present = [
        x for x in advised_keywords(advice) if x in ("where", "sizes", "options", "tensors") and getattr(declaration, x)
    ]
    parts = [_HIDES] if _hides(declaration, advice) else []
    if present:
        parts.append(f"add it to the {' and '.join(present)} that you have")
    return "; ".join(parts)


def _hides(declaration: Declaration, advice: str) -> bool:
    """Whether the advice keeps cases from the kernel, as against saying what the kernel computes on them."""
    keywords = advised_keywords(advice)
    narrowing = {"where", "sizes", "dtypes", "contiguous", "tensors"}
    narrowing |= {x.name for x in declaration.op.conventions if x.permits}
    return bool(narrowing & keywords.keys() or keywords.get("options", {}).keys() & declaration.parameters.named.keys())
