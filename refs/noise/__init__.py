"""The rounding model: how far a correct kernel's results may lie from the exact ones.

`refs.chunked` computes each value, and asks this package for the variance of a correct kernel's error in it. A name
that starts with `var_` is such a variance, and `r` is the `Rounding`. Errors are carried to first order: `f(x)` has the
variance of x times the square of f's slope. A small whole factor, such as the 2 in `2 * r.storage`, counts roundings.

Every other constant says where it comes from:

- Derived: it follows from the number format or from the argument beside it.
- Hardware: it is a limit of float32 or of a GPU's instructions.
- Chosen: it is a judgement, with no derivation or fit on record. Two runs bound it: correct kernels must raise no
  false alarm (`ci/false_alarms.py`), and planted faults must be caught (`ci/scorecard`). Repeat both after a change.
"""
