"""Between right and wrong: errors that only undeclared rounding explains."""

import contextlib
from collections import deque

import torch
from torch import Tensor

from ...fixtures import Case
from ...refs import ROUNDING_TERMS
from ..spec.slot import Tensors
from .compare import compare_values, slope, z_limit, z_scores
from .oracle import Oracle

NONE: frozenset[str] = frozenset()
ALL = frozenset(ROUNDING_TERMS)
_SMALL = 2**23  # work
_WOULD_HAVE_SHOWN = 20  # times the noise without the term
_FEWEST_PEERS = 24
_LARGEST_TF32_BIAS = 2**-8
_NEWTON_STEPS, _SETTLED = 4, 1e-4
_QUIET = 3  # sigmas that nine in ten peers stay below
_STANDS_OUT = 4  # times that level


class Precision:
    """What a run has learnt of one kernel's rounding."""

    def __init__(self) -> None:
        self.needed = NONE
        self.confirmed: set[tuple[str, ...]] = set()  # dtypes and options under which moderate values showed it too
        self._examples: list[tuple[Oracle, Tensors]] = []  # the results that made `needed` grow
        self._clean: deque[Oracle] = deque(maxlen=6)

    def copy(self) -> "Precision":
        other = Precision()
        other.adopt(self)
        return other

    def adopt(self, other: "Precision") -> None:
        self.needed, self.confirmed = other.needed, set(other.confirmed)
        self._examples, self._clean = list(other._examples), other._clean.copy()

    def bearing_on(self, case: Case) -> tuple[frozenset[str], bool, int]:
        """What the pass rule reads of this when it judges the case, unless it goes on to learn from it."""
        return self.needed, path_of(case) in self.confirmed, len(self._examples)

    def passed(self, oracle: Oracle) -> None:
        """Notes a case that needed no terms. Small ones with special values are the ones that rule terms out.

        An option adds places that a term covers and that the kernel need not round in, so only flags may be on.
        """
        case = oracle.case
        off = oracle.op.family.make(case.dtype, case.sizes, None, case.documents).options
        plain = all(off[name] is False or value == off[name] for name, value in case.options.items())
        if plain and case.values and oracle.op.family.work(case) < _SMALL:
            self._clean.append(oracle)

    def _ruled_out(self, term: str) -> bool:
        """Whether a kernel that rounds there could hardly have passed a case that this one has."""
        for oracle in self._clean:
            base, loose = oracle.expected(NONE), oracle.compute(frozenset([term]))
            names = (name for name in oracle.op.numeric(base) if not oracle.op.slot(name).float32)
            if any((loose[name].sigma / base[name].sigma).median() > _WOULD_HAVE_SHOWN for name in names):
                return True
        return False

    def explanation(self, oracle: Oracle, results: Tensors) -> frozenset[str] | None:
        """Some terms that explain the results, the known ones if they do; None if no rounding does."""
        tried = (self.needed, ALL) if self.needed else (ALL,)
        return next((terms for terms in tried if _explains(terms, oracle, results)), None)

    def learn(self, oracle: Oracle, results: Tensors) -> None:
        """Finds the fewest terms that explain these results and the earlier ones, trying the likeliest first."""
        self._examples.insert(0, (oracle, results))
        spare = sorted((term for term in ROUNDING_TERMS if term not in oracle.declaration.rounds), key=self._ruled_out)

        def enough(terms: frozenset[str]) -> bool:
            return bool(terms) and all(_explains(terms, *example) for example in self._examples)

        alone = [frozenset([term]) for term in spare if term not in self.needed]
        if single := next(filter(enough, alone), None):
            # Rounded scores cover a merge by a rounded lse too, so no later case would correct that guess.
            narrower = frozenset(["lse"])
            merges = oracle.case.ranks > 1 and single == {"scores"} and narrower in alone
            self.needed = narrower if merges and enough(narrower) else single
            return
        terms = next(filter(enough, (self.needed | term for term in alone if self.needed)), frozenset(spare))
        for term in reversed(spare):
            if term in terms and enough(terms - {term}):
                terms -= {term}
        self.needed = terms


def path_of(case: Case) -> tuple[str, ...]:
    """The dtype and the options, which decide where a kernel rounds."""
    return str(case.dtype), *case.active_options


def _explains(terms: frozenset[str], oracle: Oracle, results: Tensors) -> bool:
    return not oracle.mismatches(results, oracle.expected(terms))


def standing_out(oracle: Oracle, results: Tensors, terms: frozenset[str]) -> dict[str, Tensor]:
    """By result, the rows that need `terms` to pass while their peers show no sign of such rounding.

    Rounding shows all over a tensor, a fault in a few rows. Peers are rows that `terms` loosen about as much.
    """
    found = {}
    for name in oracle.op.numeric(results):
        got, base, loose = results[name], oracle.expected(NONE)[name], oracle.expected(terms)[name]
        z, loosening = z_scores(got, base).abs(), (loose.sigma / base.sigma).nan_to_num(1.0)
        if z.numel() < _FEWEST_PEERS or z.max() <= (limit := z_limit(z.numel())):
            continue
        if base.or_infinite is not None:  # a row that sees no key is nobody's peer, unless it has rounded its sink
            loosening = loosening.masked_fill(base.or_infinite & (z <= limit), 0)
        worst_loosening = loosening.flatten()[z.argmax()]
        loosening = loosening.masked_fill((base.value == 0) & (z == 0), 0)  # zero is exact in any precision
        if oracle.op.slot(name).axes[-1] not in oracle.op.token_axes:
            z, loosening = z.amax(-1), loosening.amax(-1)
        peers = z[loosening >= 1 + (worst_loosening - 1) / 3]
        if len(peers) < _FEWEST_PEERS:
            continue
        usual = torch.kthvalue(peers, 9 * len(peers) // 10).values
        if usual >= _QUIET:
            return {}  # the rounding is real, and sparse results show it only here and there
        if z.max() > _STANDS_OUT * usual:
            found[name] = (z > limit).cpu()
    return found


def bias(oracle: Oracle, results: Tensors, try_options: bool) -> tuple[str, float] | None:
    """A result or a numeric option that is off by one ratio, more than a rounded constant could be, and that ratio.

    Rounding goes both ways. The ratio must account for the error with no undeclared term.
    """
    expected = oracle.expected(NONE)
    wrong = [found.output for found in oracle.mismatches(results, expected)]
    if wrong and not any(results[x].dim() for x in wrong):  # a scalar fits any ratio, so ask the other results
        wrong = oracle.op.numeric(results)
    if not (name := next((x for x in wrong if results[x].dim() and not oracle.op.slot(x).discrete), None)):
        return None
    least = max(torch.finfo(oracle.case.torch_dtype).eps, _LARGEST_TF32_BIAS)
    got, estimate = results[name].double(), expected[name]
    if got.numel() < _FEWEST_PEERS * (got.shape[-1] if got.dim() > 2 else 1):
        return None  # one row's rounding can be a ratio
    for option, asked in oracle.case.options.items() if try_options else ():
        if type(asked) is float and asked:
            with contextlib.suppress(ValueError):  # the reference refuses an option that is moved out of its range
                if ratio := _ratio_of_option(oracle, results, name, option, least):
                    return option, ratio
    ratio = slope(got, estimate, estimate.value)
    if ratio and abs(ratio - 1) > least and not compare_values(name, got / ratio, estimate):
        return name, ratio
    return None


def _ratio_of_option(oracle: Oracle, results: Tensors, name: str, option: str, least: float) -> float | None:
    asked, estimate = oracle.case.options[option], oracle.expected(NONE)[name]
    change = oracle.compute(NONE, **{option: asked * 1.001})[name].value - estimate.value
    ratio = 1 + 0.001 * slope(results[name].double() - estimate.value.cpu(), estimate, change)
    if least / 2 < abs(ratio - 1) < 0.5:
        ratio = _refined(oracle, results, name, option, ratio)
    if not least < abs(ratio - 1) < 0.5:
        return None
    return None if oracle.mismatches(results, oracle.compute(NONE, **{option: asked * ratio})) else ratio


def _refined(oracle: Oracle, results: Tensors, name: str, option: str, ratio: float) -> float:
    """Improves `ratio` by Newton's method: on a scalar result, which is the most exact, or else on `name`."""
    name = next((key for key, x in results.items() if not x.dim()), name)
    for _ in range(_NEWTON_STEPS):
        step = newton_step(oracle, NONE, name, results[name], option, oracle.case.options[option] * ratio)
        ratio *= 1 + step if abs(step) < 0.5 else 1
        if not _SETTLED < abs(step) < 0.5:
            break
    return ratio


def newton_step(oracle: Oracle, terms: frozenset[str], name: str, got: Tensor, option: str, value: float) -> float:
    """The relative change of an option, from `value`, that brings the result `name` nearest to `got`."""
    here, beside = (oracle.compute(terms, **{option: value * x})[name] for x in (1, 1.001))
    return 0.001 * slope(got.double().cpu() - here.value.cpu(), here, beside.value - here.value)
