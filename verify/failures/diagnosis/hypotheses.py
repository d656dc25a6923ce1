"""Hypotheses under which a wrong result would be right: a usual mix-up, a constant factor, an option a little off."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence

from ....refs import Estimate
from ...checks.finding import Finding
from ...checks.trial import Trial
from ...numerics.compare import compare_values, slope, tells_from_zero
from ...numerics.precision import ALL, NONE, newton_step
from ...spec.op import Hypothesis, MixUp

Evidence = Sequence[tuple[Trial, Finding]]


def _terms(trial: Trial, finding: Finding) -> frozenset[str]:
    """The loosest rounding under which the true reference still rejects every wrong result."""
    for terms in (ALL, trial.runner.precision.needed):
        if len(trial.oracle.mismatches(finding.results, trial.oracle.expected(terms))) >= len(finding.mismatches):
            return terms
    return NONE


def _mended(trial: Trial, finding: Finding, expected: dict[str, Estimate]) -> tuple[set[str], bool]:
    """The wrong results that `expected` accounts for, and whether it accounts for all results."""
    rejected = {found.output for found in trial.oracle.mismatches(finding.results, expected)}
    wrong = {found.output for found in finding.mismatches}
    informative = {name for name in wrong if name not in expected or tells_from_zero(expected[name])}
    return (wrong - rejected) & informative if rejected else wrong, not rejected


def _try(trial: Trial, finding: Finding, candidate: MixUp) -> tuple[set[str], bool]:
    expected = trial.oracle.compute(_terms(trial, finding), **candidate.arguments)
    return _mended(trial, finding, candidate.convert(expected) if candidate.convert else expected)


def mix_up(evidence: Evidence, whole: bool = True) -> Hypothesis | None:
    """The first of the op's mix-ups that explains, on every case, all results if `whole`, and otherwise some."""
    tables = [
        {x.sentence: x for x in trial.op.mix_ups(trial.declaration, trial.case, trial.oracle.inputs)}
        for trial, _ in evidence
    ]
    for sentence, candidate in tables[0].items():
        explained = {found.output for found in evidence[0][1].mismatches}
        for (trial, finding), table in zip(evidence, tables):
            mended, complete = _try(trial, finding, table[sentence]) if sentence in table else (set(), False)
            if whole and not complete:
                break
            if not whole and not (explained := explained & mended):
                break
        else:
            if whole:
                return Hypothesis(sentence, candidate.declaration or "")
            in_backward = all(found.output in evidence[0][0].op.gradients for found in evidence[0][1].mismatches)
            partial = f"{sentence} (that explains {', '.join(sorted(explained))})"
            return Hypothesis(f"in the backward, {partial}" if in_backward else partial)
    return None


def constant_factor(evidence: Evidence) -> Hypothesis | None:
    """Finds one factor by which the first wrong result is off on every case, and what that factor may mean."""
    name = evidence[0][1].output or ""
    descriptions = []
    for trial, finding in evidence:
        expected = trial.oracle.expected(_terms(trial, finding))
        factor = slope(finding.results[name].double().cpu(), expected[name], expected[name].value)
        if not math.isfinite(factor) or abs(factor) < 1e-6:
            return None
        meanings = [(value, meaning) for value, meaning in _factors(trial) if abs(value - 1) > 1e-3]
        guesses = [
            (x, meaning) for value, meaning in meanings for x in (value, 1 / value) if abs(factor / x - 1) < 0.02
        ]
        guesses += [(x, "") for x in (round(factor), 1 / (round(1 / factor) or 1)) if x and abs(factor / x - 1) < 0.02]
        fitting = [
            guess
            for guess in (*guesses, (factor, None))
            if not compare_values(name, finding.results[name].double() / guess[0], _widened(expected[name], guess[0]))
        ]
        if not fitting:
            return None
        descriptions.append(fitting)
    # One factor, or one meaning, must serve every case; and any single row is some multiple of the right one.
    consistent = [
        (factor, meaning)
        for factor, meaning in descriptions[0]
        if all(
            any(x[1] == meaning and (meaning or abs(x[0] / factor - 1) < 0.01) for x in rest) for rest in descriptions
        )
    ]
    result = evidence[-1][1].results[name]
    if not consistent or (result.dim() and (result.numel() <= result.shape[-1] > 1 or result.numel() == 1)):
        return None
    factor, meaning = consistent[0]
    if not result.dim() and not meaning:
        return None
    if factor == -1:
        return Hypothesis(f"{name} has the wrong sign")
    size = f"{factor:.4g}x too large" if abs(factor) > 1 else f"{1 / factor:.4g}x too small"
    return Hypothesis(
        f"{name} is {'about' if meaning is None else 'exactly'} {size}{f': {meaning}' if meaning else ''}"
    )


def _widened(expected: Estimate, factor: float) -> Estimate:
    """Widens the sigma for a result that is too small: near underflow it was rounded more coarsely in proportion."""
    return dataclasses.replace(expected, sigma=expected.sigma * max(1, min(2, 1 / abs(factor))))


def _factors(trial: Trial) -> list[tuple[float, str]]:
    sizes, options = trial.case.sizes, trial.case.options
    factors: list[tuple[float, str]] = [(sizes["ranks"], "the number of ranks")]
    for axes in (axes for axes in trial.op.independent_axes if len(axes) == 2):
        factors.append((sizes[axes[0]] / sizes[axes[1]], f"{axes[0]} / {axes[1]}"))
    factors += [(value, f"the value of {name}") for name, value in options.items() if type(value) is float and value]
    factors += [(value, meaning) for meaning, value in trial.op.factors(trial.case).items()]
    return [*factors, (math.log(2), "a mix-up of base 2 and base e")]


def fitted_option(evidence: Evidence) -> Hypothesis | None:
    """Finds a numeric option that, times one ratio, explains every result on every case."""
    for option, asked in evidence[-1][0].case.options.items():
        if type(asked) is float and asked and evidence[0][0].case.options[option]:
            with contextlib.suppress(ValueError):  # the reference refuses an option that is moved out of its range
                if ratio := _fitted_ratio(evidence, option):
                    return Hypothesis(f"the kernel uses a {option} that is {ratio:.4g}x the one it was given")
    return None


def _fitted_ratio(evidence: Evidence, option: str) -> float | None:
    """Fits a numeric option to the case that has the most to say, by Newton's method."""
    trial, finding = evidence[-1]
    name, terms, asked, ratio = finding.output or "", _terms(trial, finding), trial.case.options[option], 1.0
    for _ in range(3):
        ratio *= 1 + newton_step(trial.oracle, terms, name, finding.results[name], option, asked * ratio)
        if not 0.25 < ratio < 4:
            return None
    return (
        ratio if all(_try(t, x, MixUp("", {option: t.case.options[option] * ratio}))[1] for t, x in evidence) else None
    )
