"""Every built-in kernel, collected by kernvet's own plugin."""

import pytest

from kernvet.kernels import declared
from kernvet.kernels.declared import *  # noqa: F403

pytestmark = pytest.mark.kernvet(cases=25, strict=True)

for _name in declared.__all__:
    # test_cp.py runs each of these by default, on fewer cases.
    if getattr(declared, _name).__kernvet__.partition and _name not in declared.QUICK:
        getattr(declared, _name).pytestmark = [pytest.mark.slow.mark]
