import pytest

from nnunet_ext.pages.tables import figure, with_deviation, with_interval


@pytest.mark.parametrize(
    ("value", "style", "text"),
    [
        (0.000312, ".3f", "0.00031"),
        (6.25e-8, ".3f", "0.000000062"),
        (-0.0004, "+.3f", "-0.00040"),
        (0.0000421, ".1%", "0.0042%"),
        (0.04, ",.1f", "0.040"),
        (0.0006, ".3f", "0.001"),
        (0.8124, ".3f", "0.812"),
        (0, ".3f", "0.000"),
        (0, "d", "0"),
        (0.1 + 0.2 - 0.3, ".3f", "0.000"),
        (float("nan"), ".3f", "nan"),
        (None, ".3f", "absent"),
    ],
)
def test_only_zero_shows_as_zero(value, style, text):
    assert figure(value, style) == text


def test_nor_does_a_bound_or_a_deviation():
    assert with_interval({"value": 0.002, "low": 0.00012, "high": 0.004}) == "0.002 (0.00012 to 0.004)"
    assert with_deviation({"mean": 0.9, "sd": 0.0002}) == "0.900 ± 0.00020"
