import pytest

from nnunet_ext.evaluation.agreement import agreement


def test_the_correlation_and_its_interval_equal_pingouins():
    figures = agreement([9, 6, 8, 7, 10, 6, 3], [8, 2, 8, 6, 9, 7, 1])
    assert list(figures["icc"].values()) == pytest.approx([0.786982, 0.198575, 0.959597], abs=1e-6)
    # The differences are 1, 4, 0, 1, 1, -1 and 2.
    deviation = ((24 - 64 / 7) / 6) ** 0.5
    assert figures["limits"] == pytest.approx([8 / 7 - 1.96 * deviation, 8 / 7 + 1.96 * deviation])


def test_a_constant_offset_is_no_agreement():
    assert agreement([11, 12, 13, 14, 15], [1, 2, 3, 4, 5])["icc"]["value"] == pytest.approx(5 / 105)


@pytest.mark.parametrize(
    ("predicted", "reference", "value"),
    [([1], [2], None), ([0] * 6, [0] * 6, None), ([1, 2, 3, 4, 5], [1, 2, 3, 4, 5], 1), ([1, 2, 3], [1, 2, 4], 0.9)],
)
def test_what_too_few_or_equal_pairs_cannot_give_is_absent(predicted, reference, value):
    assert agreement(predicted, reference)["icc"] == {
        "value": value and pytest.approx(value),
        "low": None,
        "high": None,
    }
