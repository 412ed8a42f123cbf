import numpy as np
import pytest

from pipeline.evaluation.metrics import calibration_error, correlation, diversity, ranks, rate, repetition


@pytest.mark.parametrize(("right", "total", "bounds"), [(8, 10, (0.4902, 0.9433)), (0, 20, (0, 0.1611))])
def test_a_rate_has_wilsons_interval(right, total, bounds):
    found = rate("x", [True] * right + [False] * (total - right))
    assert list(found.values()) == pytest.approx([right / total, *bounds], abs=1e-4)


def test_trials_that_hang_together_count_as_one_and_independent_ones_each():
    assert rate("x", [6] * 8 + [0] * 2, 6) == pytest.approx(rate("x", [1] * 8 + [0] * 2))
    assert rate("x", [0, 1, 1, 2] * 5, 2) == pytest.approx(rate("x", [0, 1] * 20))


def test_rank_correlation_gives_ties_their_mean_rank():
    assert ranks([5, 1, 5, 3]).tolist() == [3.5, 1, 3.5, 2]
    assert correlation(ranks([1, 2, 3, 4]), ranks([10, 30, 20, 999])) == pytest.approx(0.8)
    assert correlation(ranks([1, 2]), ranks([7, 7])) == 0


def test_calibration_is_the_gap_between_confidence_and_being_right():
    assert calibration_error(np.log(3) * np.array([1, 1, 1, -1])) == pytest.approx(0)
    assert calibration_error(np.log(9) * np.array([1, -1])) == pytest.approx(0.4)


def test_diversity_and_repetition():
    assert diversity(["a b c", "a b d"]) == 3 / 4
    assert diversity(["yes", "yes", "", ""]) == 2 / 4
    assert repetition(["a b a b a b", "a b a"]) == 2 / 5
