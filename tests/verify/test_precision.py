import pytest

from kernvet.fixtures.attention.family import ATTENTION
from kernvet.kernels import styles
from kernvet.kernels.declared.tiled import declare
from kernvet.verify.engine.run import verify
from kernvet.verify.report.model import Observer
from kernvet.verify.settings import Settings
from kernvet.verify.spec.discovery import Target


@pytest.mark.parametrize("style", [styles.ScaledQ, styles.CoarseExp])
def test_rows_that_see_only_the_sink_do_not_make_real_rounding_look_like_a_fault(style):
    sizes, options = (
        {"q_len": 168, "kv_len": 3, "heads": 6, "head_dim": 128},
        {"causal": True, "sinks": True, "softcap": 30.0},
    )
    case = ATTENTION.make("float16", sizes, options)
    report = verify(Target.of(declare(style())), Settings(device="cpu"), Observer(), replayed=[case])
    assert report.verdict == "imprecise"


def test_an_option_at_the_end_of_its_range_is_not_fitted_past_it():
    from kernvet.kernels.declared import fused_swiglu_quant
    from kernvet.verify.numerics.oracle import Oracle
    from kernvet.verify.numerics.precision import NONE, bias

    declaration = fused_swiglu_quant.__kernvet__
    case = declaration.op.family.make("bfloat16", {"tokens": 64}, {"format": "hifloat8", "target_amax": 32768.0})
    oracle = Oracle(declaration, case, "cpu")
    name, ratio = bias(oracle, {"y_origin": 1.05 * oracle.expected(NONE)["y_origin"].value}, try_options=True)
    assert (name, ratio) == ("y_origin", pytest.approx(1.05))
