import math

import pytest

from workbench.measure.accuracy import flips, paired_interval


def test_flips_are_counted_each_way():
    assert flips([True, False, False, True, False], [True, True, True, False, False]) == (2, 1)


def test_with_no_flip_the_interval_still_has_a_width():
    low, high = paired_interval(0, 0, 100, 0.95)
    assert low == pytest.approx(-high) and 0.036 < high < 0.06  # the exact bound on the rate of flips is 3.6%


def test_it_leaves_out_zero_where_the_sign_test_does():
    assert [paired_interval(lost, 0, 1000, 0.95)[1] < 0 for lost in range(4, 8)] == [False, False, True, True]


def test_with_many_flips_it_is_the_usual_interval():
    error = math.sqrt(700 - 100**2 / 10_000) / 10_000
    assert paired_interval(400, 300, 10_000, 0.95) == pytest.approx(
        (-0.01 - 1.96 * error, -0.01 + 1.96 * error), abs=2e-4
    )


@pytest.mark.parametrize(("losing", "gaining"), [(0.005, 0.005), (0.02, 0), (0.05, 0.01), (0.1, 0.1), (0.4, 0.1)])
def test_it_covers_the_true_difference(losing, gaining):
    count, covered = 40, 0
    for lost in range(count + 1):
        for gained in range(count + 1 - lost):
            ways = math.comb(count, lost) * math.comb(count - lost, gained)
            chance = ways * losing**lost * gaining**gained * (1 - losing - gaining) ** (count - lost - gained)
            low, high = paired_interval(lost, gained, count, 0.95)
            covered += chance * (low <= gaining - losing <= high)
    assert covered >= 0.95
