"""Which answers of a file have a separator that may mean two things."""

import pytest

from pipeline.grading.separators import doubtful_separators


@pytest.mark.parametrize(
    ("others", "delimiter", "is_doubtful"),
    [
        (["2,3", "0.5"], ",", False),
        (["2,3"], ",", True),
        (["2,3", "0.5"], ";", True),
        (["192.168.100.1"], None, False),
        (["1.200.000"], None, True),
    ],
)
def test_a_thousands_separator_is_doubted_only_beside_a_sign_of_decimal_commas(others, delimiter, is_doubtful):
    assert ("1,000" in doubtful_separators(["1,000", *others], delimiter, commas_list=True)) == is_doubtful
