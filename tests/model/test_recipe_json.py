import pytest

import jaxquant as jq

# Version 1 of the format. Every later release must read this text as this recipe.
TEXT = """{
  "version": 1,
  "rules": [
    {"pattern": "*/tête/*", "preset": null},
    {"pattern": "a", "preset": "w4", "method": "gptq"},
    {"pattern": "b", "weight": {"dtype": "nf4", "reduce_axis": "contracting", "group_size": 8}},
    {"pattern": "c", "weight": {"dtype": "int8", "reduce_axis": [0, 1], "calibration": "mse"}},
    {"pattern": "*", "weight": {"dtype": "int2", "scale_dtype": "float16"}, \
"activation": {"dtype": "uint8", "symmetric": false, "calibration": {"percentile": 99.9}}}
  ]
}
"""
RECIPE = jq.Recipe(
    jq.Rule("*/tête/*", None),
    jq.Rule("a", "w4", method="gptq"),
    jq.Rule("b", weight=jq.Scheme("nf4", reduce_axis="contracting", group_size=8)),
    jq.Rule("c", weight=jq.Scheme(reduce_axis=(0, 1), calibration=jq.MSE())),
    jq.Rule(
        "*",
        weight=jq.Scheme("int2", scale_dtype="float16"),
        activation=jq.Scheme("uint8", symmetric=False, calibration=jq.Percentile(99.9)),
    ),
)


def test_a_recipe_survives_json_and_printing():
    assert RECIPE.to_json() == TEXT
    for text in (TEXT, "\ufeff" + TEXT, TEXT.encode("utf-8-sig"), TEXT.encode("utf-16")):
        assert jq.Recipe.from_json(text) == RECIPE
    assert eval(repr(RECIPE), vars(jq)) == RECIPE
    assert jq.Recipe.from_json(jq.Recipe().to_json()) == jq.Recipe()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"group_size"', '"groupsize"', r'rules\[2\].weight: "groupsize".*mean "group_size"'),
        ('"preset": "w4"', '"preset": "w5"', r"rules\[1\]: 'w5' is not a preset"),
        ('"gptq"', '"gtpq"', r"rules\[1\]: method='gtpq'"),
        ('"nf4"', '"nf3"', r"rules\[2\].weight: dtype='nf3'"),
        (": 8}", ': "8"}', "group_size must be a positive integer or None, not '8'"),
        ("false", '"false"', r"rules\[4\].activation: symmetric must be"),
        ('"mse"', '"mae"', '"calibration" is "mae"'),
        ("99.9", "0.999", r"Percentile\(0.999\)"),
        (', "preset": null', "", r'rules\[0\]: Add "preset"'),
        ('"pattern": "a", ', "", '"pattern" is missing'),
        ('"method"', '"preset"', '"preset" twice'),
        ('"rules"', '"rule"', 'mean "rules"'),
        ('"version": 1', '"version": 2', "is 2.*upgrade"),
        ("}}}", "}}},", "not valid JSON.*line"),
        (TEXT, "[]", "Expected an object"),
    ],
)
def test_a_wrong_key_or_value_is_named(old, new, message):
    with pytest.raises(ValueError, match=message):
        jq.Recipe.from_json(TEXT.replace(old, new))


def test_a_calibrator_of_ones_own_cannot_be_stored():
    with pytest.raises(TypeError, match="JSON cannot hold"):
        jq.Recipe(jq.Rule("*", weight=jq.Scheme(calibration=divmod))).to_json()
