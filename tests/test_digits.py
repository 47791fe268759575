import numpy as np
import pytest

import digits


@pytest.mark.parametrize("run", [digits.with_nnx, digits.with_linen])
def test_int8_is_within_half_a_point_and_conversion_keeps_the_accuracy(standard_promotion, run):
    logits = run()
    accuracy = {name: digits.accuracy(x) for name, x in logits.items()}
    assert accuracy["float"] > 96
    assert not np.allclose(logits["post-training"], logits["float"], atol=1e-3)
    assert min(accuracy.values()) >= accuracy["float"] - 0.5
    assert accuracy["QAT, converted"] == accuracy["QAT"]
