"""Hypotheses under which a wrong result would be right: a usual mix-up, a constant factor, an option a little off."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import torch

from ....fixtures.recipe import Recipe
from ....refs import Estimate
from ...checks.finding import Finding
from ...checks.trial import Trial
from ...errors import CallFailed, Unsupported
from ...numerics.compare import compare_values, slope, tells_from_zero
from ...numerics.precision import ALL, NONE, newton_step
from ...spec.op import Estimates, Hypothesis, MixUp
from ...spec.slot import Tensors
from .samples import small_cases

Evidence = Sequence[tuple[Trial, Finding]]  # the smallest case, then the first
Mistakes = Callable[[Trial], Sequence[MixUp]]  # a hypothesis, as the mix-ups that it makes on any case
_CLEARLY_BETTER = 0.5  # the share of the true reference's distance from the results that a mix-up may leave
_DECIDING_CASES = 24
_CONFIRMING_CASES = 6
_ONLY_HERE = "the kernel is right on a usual case, but the results of this one fit a mistake"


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


def mix_ups_by_sentence(trial: Trial) -> dict[str, MixUp]:
    return {x.sentence: x for x in trial.op.mix_ups(trial.declaration, trial.case, trial.oracle.inputs)}


def mistaken(trial: Trial, terms: frozenset[str], mistakes: Sequence[MixUp]) -> Estimates:
    """What a kernel that makes all of `mistakes` computes. Of two that change the same argument, the first counts."""
    arguments: dict[str, object] = {}
    conversions = []
    for mistake in mistakes:
        if arguments.keys().isdisjoint(mistake.arguments):
            arguments |= mistake.arguments
            conversions.append(mistake.convert)
    expected = trial.oracle.compute(terms, **arguments)
    for convert in filter(None, conversions):
        expected = convert(expected)
    return expected


def _is_clearly_better(trial: Trial, finding: Finding, expected: Estimates, name: str) -> bool:
    """Whether `expected` is much nearer to the wrong elements than the truth is, not merely noisier."""
    if trial.op.slot(name).discrete:
        return True
    wrong = next(found.wrong for found in finding.mismatches if found.output == name)
    got, sigma = finding.results[name].double().cpu(), expected[name].sigma.cpu()

    def distance(estimate: Estimate) -> float:
        value = estimate.value.cpu()
        z = torch.where((got == value) | sigma.isinf(), 0, (got - value) / sigma).nan_to_num(1e30, 1e30, 1e30)
        return float((z if wrong is None else z[wrong]).norm())

    return distance(expected[name]) <= _CLEARLY_BETTER * distance(trial.oracle.expected(NONE)[name])


def _observed(trial: Trial) -> tuple[Tensors, frozenset[str]]:
    """The kernel's results on a further case, and the rounding to allow for in them."""
    results, needed = trial.open(trial.memory.zeroed).results, trial.runner.precision.needed
    return results, ALL if trial.oracle.mismatches(results, trial.oracle.expected(needed)) else needed


class _Test:
    """Tries hypotheses on the evidence, and then has them predict the kernel's results on values of another kind."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = [(trial, finding, _terms(trial, finding)) for trial, finding in evidence]

    def explained(self, mistakes: Mistakes, whole: bool) -> set[str]:
        """The wrong results that `mistakes` explain on every case; none if `whole` and any result is left over."""
        explained = {found.output for found in self.evidence[0][1].mismatches}
        told_apart = False
        for trial, finding, terms in self.evidence:
            if not (made := mistakes(trial)):
                return set()
            expected = mistaken(trial, terms, made)
            mended, complete = _mended(trial, finding, expected)
            explained = explained if whole else explained & mended
            if not explained or (whole and not complete):
                return set()
            told_apart = told_apart or any(_is_clearly_better(trial, finding, expected, x) for x in mended)
        if not told_apart:
            return set()
        refuted = self._mispredicted(mistakes) | self._otherwise_wrong(mistakes) | self._wrong_as_mistaken(mistakes)
        return set() if whole and refuted else explained - refuted

    def _wrong_as_mistaken(self, mistakes: Mistakes) -> set[str]:
        """Asks for the options that the kernel is said to use instead: one that swaps two values is wrong there too."""
        trial = self.evidence[-1][0]
        (made, *others), case = mistakes(trial), trial.case
        if others or not trial.can_try_other_cases or made.convert or not made.arguments.keys() <= case.options.keys():
            return set()
        if any(name in trial.op.inputs or torch.is_tensor(x) for name, x in made.arguments.items()):
            return set()
        other = case.replace(**made.arguments)
        if other == case or trial.op.family.malformed(other) or not trial.op.family.admits(trial.space, other):
            return set()
        with contextlib.suppress(CallFailed, Unsupported):
            results, terms = _observed(as_mistaken := trial.on(other))
            expected = mistaken(as_mistaken, terms, mistakes(as_mistaken))
            return {found.output for found in as_mistaken.oracle.mismatches(results, expected)}
        return set()

    def is_absent_from_usual_cases(self, mistakes: Mistakes, explained: set[str]) -> bool:
        """Whether the kernel is right where the `explained` results would not be if it always made `mistakes`.

        It is asked on usual sizes, also with usual values of the options that it is said to get wrong.
        """
        trial = self.evidence[0][0]
        if not (usual := trial.on_usual_sizes()):
            return False
        family, concerned = trial.op.family, {name for made in mistakes(trial) for name in made.arguments}
        options = {x: family.options[x].on for x in concerned & usual.case.active_options.keys()}
        for case in dict.fromkeys((usual.case, usual.case.replace(**options))):
            if family.malformed(case) or not family.admits(trial.space, case):
                continue
            with contextlib.suppress(CallFailed, Unsupported):
                results, terms = _observed(other := trial.on(case))
                unlike = other.oracle.mismatches(results, mistaken(other, terms, mistakes(other)))
                if other.is_right(results) and any(found.output in explained for found in unlike):
                    return True
        return False

    @functools.cached_property
    def _wrong_on_usual_sizes(self) -> tuple[Trial, Tensors] | None:
        """On tiny sizes, such as two rows, a count that is one short looks like no count at all."""
        with contextlib.suppress(CallFailed, Unsupported):
            if usual := self.evidence[0][0].on_usual_sizes():
                results = usual.open(usual.memory.zeroed).results
                return (usual, results) if usual.oracle.mismatches(results, usual.oracle.expected(ALL)) else None
        return None

    def _otherwise_wrong(self, mistakes: Mistakes) -> set[str]:
        """The results that `mistakes` do not account for on usual sizes, if the kernel is wrong there."""
        if self._wrong_on_usual_sizes is None or not (made := mistakes(self._wrong_on_usual_sizes[0])):
            return set()
        usual, results = self._wrong_on_usual_sizes
        return {found.output for found in usual.oracle.mismatches(results, mistaken(usual, ALL, made))}

    @functools.cached_property
    def _on_plain_values(self) -> tuple[Trial, Tensors, frozenset[str]] | None:
        """The kernel's results on the larger case with other, plain values, and the rounding to allow for in them.

        On special values, such as one key that takes all the weight, quite different mistakes give the same results.
        """
        trial = self.evidence[-1][0]
        if not trial.can_try_other_cases:
            return None
        plain = trial.on(trial.case.replace(values=(), seed=trial.case.seed + 1))
        return plain, *_observed(plain)

    def _mispredicted(self, mistakes: Mistakes) -> set[str]:
        if self._on_plain_values is None:
            return set()
        trial, results, terms = self._on_plain_values
        if not (made := mistakes(trial)):
            return set()
        return {found.output for found in trial.oracle.mismatches(results, mistaken(trial, terms, made))}

    def best(self, rivals: Mapping[str, Mistakes]) -> str | None:
        """The hypothesis that further cases leave of those that all fit; None if they leave several that differ."""
        left, (trial, finding, terms) = list(rivals), self.evidence[-1]
        if len(left) > 1 and trial.can_try_other_cases:
            space = dataclasses.replace(trial.space, contiguous=True)
            for case in small_cases(trial.op, space, _DECIDING_CASES, lambda x: not x.subgroup):
                other = trial.on(case.replace(values=()))
                if len(left) > 1 and any(rivals[x](other) for x in left):
                    left = _predicting(other, {x: rivals[x] for x in left}) or left
        if len(left) > 1:
            first, *others = (mistaken(trial, terms, rivals[x](trial)) for x in left)
            names = [name for name in finding.results if name in first]
            if not all(first[x].value.allclose(other[x].value, equal_nan=True) for other in others for x in names):
                return None
        return left[0] if left else None


def _predicting(trial: Trial, rivals: Mapping[str, Mistakes]) -> list[str]:
    """The hypotheses that predict the kernel's results on the trial's case."""
    try:
        results, terms = _observed(trial)
    except (CallFailed, Unsupported):
        return []
    predictions = ((name, mistaken(trial, terms, mistakes(trial))) for name, mistakes in rivals.items())
    return [name for name, expected in predictions if not trial.oracle.mismatches(results, expected)]


def mix_up(evidence: Evidence, whole: bool = True, besides: Sequence[str] = ()) -> Hypothesis | None:
    """The one of the op's mix-ups that explains, on every case, all results if `whole`, and otherwise most.

    The kernel is taken to make the mix-ups with the sentences `besides` as well.
    """
    test, table = _Test(evidence), functools.cache(mix_ups_by_sentence)

    def mistakes(sentence: str, trial: Trial) -> list[MixUp]:
        offered = table(trial)
        return [offered[x] for x in (sentence, *besides) if x in offered] if sentence in offered else []

    trial, smallest = evidence[0]
    hypotheses = {x: functools.partial(mistakes, x) for x in table(trial) if x not in besides}
    explained = {sentence: test.explained(hypothesis, whole) for sentence, hypothesis in hypotheses.items()}
    most = max(map(len, explained.values()), default=0)
    if not most or not (sentence := test.best({x: y for x, y in hypotheses.items() if len(explained[x]) == most})):
        return None
    is_special = test.is_absent_from_usual_cases(hypotheses[sentence], explained[sentence])
    if whole:
        said = f"{_ONLY_HERE}: {sentence}" if is_special else sentence
        return Hypothesis(said, table(trial)[sentence].declaration or "", mix_up=sentence)
    if is_special or not any(smallest.results[name].dim() for name in explained[sentence]):
        return None  # one number, or one special case, fits by chance
    in_backward = all(found.output in trial.op.gradients for found in smallest.mismatches)
    partial = f"{sentence} (that explains {', '.join(sorted(explained[sentence]))})"
    return Hypothesis(f"in the backward, {partial}" if in_backward else partial)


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
    if meaning is None and not _holds_on_usual_sizes(evidence[0][0], name, factor):
        return None
    if factor == -1:
        return Hypothesis(f"{name} has the wrong sign")
    size = f"{factor:.4g}x too large" if abs(factor) > 1 else f"{1 / factor:.4g}x too small"
    return Hypothesis(
        f"{name} is {'about' if meaning is None else 'exactly'} {size}{f': {meaning}' if meaning else ''}"
    )


def _holds_on_usual_sizes(trial: Trial, name: str, factor: float) -> bool:
    """False if a factor of no known meaning is another one there: then it only follows from the sizes."""
    if not (usual := trial.on_usual_sizes()):
        return True
    try:
        got, expected = _observed(usual)[0][name].double(), usual.oracle.expected(ALL)[name]
    except (CallFailed, Unsupported):
        return True
    return not compare_values(name, got / factor, _widened(expected, factor))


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

    def mistakes(other: Trial) -> list[MixUp]:
        return [MixUp("", {option: other.case.options[option] * ratio})]

    if not _Test(evidence).explained(mistakes, whole=True):
        return None
    if not trial.can_try_other_cases:
        return ratio
    # A count that is off on special cases looks like a factor there, so cases of other sizes must show the ratio too.
    usual = trial.op.family.fit(trial.space, Recipe(options={option: asked}), 0)
    others = small_cases(trial.op, trial.space, _CONFIRMING_CASES, lambda x: x.options[option] and not x.subgroup)
    plain = (trial.on(case.replace(values=())) for case in (usual, *others) if case)
    return ratio if all(_predicting(other, {option: mistakes}) for other in plain) else None
