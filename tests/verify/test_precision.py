import pytest

from kernvet.fixtures.attention import complete
from kernvet.kernels import styles
from kernvet.kernels.declared.tiled import declare
from kernvet.verify.run import Observer, verify
from kernvet.verify.settings import Settings
from kernvet.verify.targets import Target


@pytest.mark.parametrize("style", [styles.ScaledQ, styles.CoarseExp])
def test_rows_that_see_only_the_sink_do_not_make_real_rounding_look_like_a_fault(style):
    sizes, options = (
        {"q_len": 168, "kv_len": 3, "heads": 6, "head_dim": 128},
        {"causal": True, "sinks": True, "softcap": 30.0},
    )
    case = complete("attention", "float16", sizes, options)
    report = verify(Target.of(declare(style())), Settings(device="cpu"), Observer(), replayed=[case])
    assert report.verdict == "imprecise"
