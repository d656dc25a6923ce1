"""Every built-in kernel, collected by kernvet's own plugin."""

import pytest

from kernvet.kernels import declared, planted
from kernvet.kernels.declared import *  # noqa: F403

pytestmark = pytest.mark.kernvet(cases=25, strict=True)

for _name in declared.__all__:
    # test_cp.py runs those with a partition by default, on fewer cases, and the scorecard its own.
    if getattr(declared, _name).__kernvet__.partition or _name in planted.CORRECT:
        getattr(declared, _name).pytestmark = [pytest.mark.slow.mark]
    elif _name.startswith("tilelang_") and "swiglu" not in _name:  # compiling these takes minutes
        getattr(declared, _name).pytestmark = [pytest.mark.long.mark]
