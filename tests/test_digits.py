import numpy as np
import pytest

import digits
import digits_2bit

pytestmark = pytest.mark.once


@pytest.mark.parametrize("run", [digits.with_nnx, digits.with_linen])
def test_int8_is_within_half_a_point_and_conversion_keeps_the_accuracy(standard_promotion, run):
    logits = run()
    accuracy = {name: digits.accuracy(x) for name, x in logits.items()}
    assert accuracy["float"] > 96
    assert not np.allclose(logits["post-training"], logits["float"], atol=1e-3)
    assert min(accuracy.values()) >= accuracy["float"] - 0.5
    assert accuracy["QAT, converted"] == accuracy["QAT"]


def test_at_two_bits_qat_beats_post_training_quantization(standard_promotion):
    accuracy = digits_2bit.accuracies()
    assert (
        accuracy["post-training"]
        < accuracy["post-training, with data"]
        < accuracy["QAT, converted"]
    )
    assert accuracy["QAT, converted"] >= accuracy["float"] - 1
