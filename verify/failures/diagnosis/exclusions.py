"""When a kernel raises on whole classes of cases: the declaration that keeps them out."""

import json
from collections.abc import Iterator, Sequence

from ....fixtures import Case
from ...spec.declaration import Declaration
from ...spec.op import Trait

_MULTIPLES = (2, 4, 8, 16, 32, 64, 128, 256)


def excluding_declaration(declaration: Declaration, raised: Sequence[Case], worked: Sequence[Case]) -> str:
    """Keywords that exclude every case that raised and none that worked; empty if no classes of cases do that."""
    if not worked:
        return ""
    classes = [x for x in _classes(declaration, worked) if x.excluded_by and not any(map(x.holds, worked))]
    left, chosen = list(raised), []
    while left:
        # The first of equals wins, and the classes come in order of how likely they are to be the true reason.
        best = max(classes, key=lambda x: sum(map(bool, map(x.holds, left))), default=None)
        if best is None or not any(map(best.holds, left)) or sum(map(bool, map(best.holds, raised))) < 2:
            return ""
        chosen.append(best)
        left = [case for case in left if not best.holds(case)]

    entries: dict[str, list[str]] = {}
    for keyword, entry in (x.excluded_by for x in chosen if x.excluded_by):
        entries.setdefault(keyword, []).append(entry)
    forms = {"where": ("lambda c: {}", " and "), "options": ("{{{}}}", ", "), "sizes": ("{{{}}}", ", ")}
    parts = []
    for keyword, texts in entries.items():
        form, separator = forms.get(keyword, ("{}", ""))
        parts.append(f"{keyword}={form.format(separator.join(texts))}")
    return ", ".join(parts)


def _classes(declaration: Declaration, worked: Sequence[Case]) -> Iterator[Trait]:
    dtypes = [dtype for dtype in declaration.dtypes if any(case.dtype == dtype for case in worked)]
    yield Trait("", lambda case: case.dtype not in dtypes, ("dtypes", json.dumps(dtypes)))
    yield from declaration.op.traits
    for name in declaration.op.options:
        if all(case.options[name] is True for case in worked):
            yield _option_off(name)
    for size in declaration.op.sizes:
        yield from _size_classes(size, sorted({case.sizes[size] for case in worked}), size in declaration.op.token_axes)


def _option_off(name: str) -> Trait:
    return Trait("", lambda case: not case.options[name], ("options", f'"{name}": [True]'))


def _size_classes(size: str, working: list[int], is_length: bool) -> Iterator[Trait]:
    multiple = max((n for n in _MULTIPLES if all(value % n == 0 for value in working)), default=1)
    if len(working) > 3 or is_length:
        yield Trait("", lambda case: case.sizes[size] % multiple, ("where", f"c.{size} % {multiple} == 0"))
        yield Trait("", lambda case: case.sizes[size] > working[-1], ("where", f"c.{size} <= {working[-1]}"))
    if len(working) <= 6 and not is_length:
        yield Trait("", lambda case: case.sizes[size] not in working, ("sizes", f'"{size}": {working}'))
