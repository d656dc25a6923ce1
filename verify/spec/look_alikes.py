"""Which of an op's keywords a parameter that kernvet does not know was probably meant to be."""

import difflib
from collections.abc import Iterable

from .op import Op

# Words that libraries put after an option's name without changing its meaning.
_ENDINGS = {"factor", "left", "limit", "p", "prob", "rate", "right", "size", "tensor"}
# Words that mark a kernel's own tuning switch, such as `block_topk`.
_TUNING = {"block", "chunk", "num", "split", "tile"}
_SHORTEST = 3  # letters; a shorter keyword is a word of too many other names
_MISSPELT = 0.82  # difflib's ratio, which two swapped letters among six still reach


def meant_keyword(op: Op, parameter: str) -> str | None:
    """Returns the keyword that other libraries call `parameter`, or else one whose name is nearly the same."""
    name = parameter.lower().strip("_")
    for keyword, option in op.family.options.items():
        if name in option.other_names:
            return keyword
    keywords = {size: keyword for keyword, size in op.size_keywords.items()} | {x: x for x in op.keywords}
    nearest = _nearest(name, sorted(keywords, key=len, reverse=True))
    return nearest and keywords[nearest]


def _nearest(name: str, keywords: Iterable[str]) -> str | None:
    """Matches another spelling, a name with words before it or a usual ending, a longer form, or a misspelling."""
    words, letters = name.split("_"), name.replace("_", "")
    spellings = {keyword.lower().replace("_", ""): keyword for keyword in keywords}
    if letters in spellings:
        return spellings[letters]
    if _TUNING & set(words):
        return None
    while len(words) > 1 and words[-1] in _ENDINGS:
        words.pop()
    tails = {"".join(words[start:]) for start in range(len(words))}
    spellings = {spelling: keyword for spelling, keyword in spellings.items() if len(spelling) >= _SHORTEST}
    close = [x for x in spellings if x in tails or (len(words) == 1 and letters.startswith(x))]
    close += difflib.get_close_matches(letters, spellings, n=1, cutoff=_MISSPELT)
    return spellings[close[0]] if close else None
