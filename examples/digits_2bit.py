"""The digits CNN with 2-bit weights: rounding, GPTQ, and quantization-aware training."""

from flax import nnx

import digits
import jaxquant as jq

TWO_BITS = jq.Scheme("int2", symmetric=False, reduce_axis="contracting")


def accuracies() -> dict[str, float]:
    model, x = digits.train_nnx(digits.NnxCnn(nnx.Rngs(0)), digits.STEPS), digits.TRAIN_X[:64]
    rule, data = jq.Rule("*", weight=TWO_BITS, method="auto"), [(x,) for x, _ in digits.batches(8)]
    trained = digits.train_nnx(jq.nnx.qat(model, x, recipe=rule), digits.STEPS)
    models = {
        "float": model,
        "post-training": jq.nnx.quantize(model, x, recipe=rule),
        "post-training, with data": jq.nnx.quantize(model, x, recipe=rule, data=data),
        "QAT, converted": jq.nnx.convert(trained),
    }
    return {name: digits.accuracy(variant(digits.TEST_X)) for name, variant in models.items()}


if __name__ == "__main__":
    print(f"Accuracy on {len(digits.TEST_Y)} held-out digits, with 2-bit weights")
    for name, accuracy in accuracies().items():
        print(f"{name:26}{accuracy:7.2f}%")
