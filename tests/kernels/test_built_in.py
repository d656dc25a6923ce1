"""Every built-in kernel, collected by kernvet's own plugin."""

import pytest

from kernvet.kernels.declared import *  # noqa: F403

pytestmark = pytest.mark.kernvet(cases=25, strict=True)
