"""Seeded numbers, rewritten as people and models write them. Every check must agree with how each was made."""

import random
from decimal import Decimal

import pytest

from pipeline.grading.grader import is_equivalent, is_right, is_same_number

CHECKS = (is_same_number, is_equivalent, is_right)
SCRIPTS = ["0123456789"] * 4 + ["٠١٢٣٤٥٦٧٨٩", "०१२३४५६७८९", "০১২৩৪৫৬৭৮৯", "０１２３４５６７８９"]  # noqa: RUF001
SEPARATORS = ["", "", ",", "{,}", r",\!", r"\,", " ", "\N{NARROW NO-BREAK SPACE}", "'"]
MINUSES = ["-", "-", "\N{MINUS SIGN}", "\N{EN DASH}"]
UNITS = ["{}", "{}", "{} eggs", "{} km/h", "{} cm^2", "{} m²", "{}kg", "{}°", "{} €", r"{}\text{{ miles}}"]
MARKUP = ["{}", "{}", "**{}**", "${}$", r"\({}\)", r"\boxed{{{}}}", r"$\boxed{{{}}}$", r"\[ \boxed{{{}}} \]", "`{}`"]
ENDINGS = [
    "{}",
    "{}.",
    "A: {}",
    "#### {}",
    "Answer: {}",
    "**Final Answer:** {}",
    "The answer is {}.",
    "The final answer is {}. I hope it is correct.",
    "So she has {} in all.",
    "<answer>{}</answer>",
    "17 * 4 = {}",
    "答案是{}。",
]
WORKINGS = ["", "", "She buys 3 bags at $4 each, so 3 * 4 = 12.\n", "#### Step 1\nHalf of $x = 26$ is 13.\n\n"]
HEDGES = [
    "{} or {}",
    "It is either {} or {}.",
    "The answer is {} or {}.",
    "It could be {}, or maybe {}.",
    "The answer is {}. Or perhaps {}.",
    "It is between {} and {}.",
    r"\boxed{{{}}} or \boxed{{{}}}",
    r"$\boxed{{{}}}$, $\boxed{{{}}}$",
    r"\boxed{{{}, {}}}",
    "<answer>{}</answer><answer>{}</answer>",
    "#### {} or {}",
]


def some_value(rng):
    whole = rng.randint(1, 10 ** rng.randint(1, 7))
    return rng.choice([1, 1, -1]) * (whole + Decimal(rng.choice(["0", "0", "0.5", "0.25", "0.04"])))


def digits_of(value, rng):
    """The digits of a positive value: as a decimal, a fraction or a percentage."""
    numerator, denominator = value.as_integer_ratio()
    grouped = f"{value:,}".replace(",", rng.choice(SEPARATORS))
    forms = [grouped] * 3 + [f"{value:.2f}", f"{value:.2f}".replace(".", ",")]
    if denominator > 1:
        whole, part = divmod(numerator, denominator)
        forms += [f"{numerator}/{denominator}", rf"\frac{{{numerator}}}{{{denominator}}}"]
        forms += [f"{whole} {part}/{denominator}", rf"{whole}\tfrac{{{part}}}{{{denominator}}}"]
    return rng.choice(forms).translate(str.maketrans(SCRIPTS[0], rng.choice(SCRIPTS)))


def quantity(value, rng):
    sign = rng.choice(MINUSES) if value < 0 else ""
    kind = rng.choice(["unit", "unit", "unit", "currency", "percent"])
    if kind == "currency":
        return sign + rng.choice(["$", r"\$", "£", "₹"]) + digits_of(abs(value), rng)
    if kind == "percent":
        return f"{sign}{abs(value) * 100:.0f}" + rng.choice(["%", r"\%", " percent"])
    return rng.choice(UNITS).format(sign + digits_of(abs(value), rng))


def completion_of(value, rng):
    return rng.choice(WORKINGS) + rng.choice(ENDINGS).format(rng.choice(MARKUP).format(quantity(value, rng)))


def reference_of(value, rng):
    return rng.choice([str(value), f"{value:,}", float(value), f"Take 2 from 9.\n#### {value}", rf"\boxed{{{value}}}"])


@pytest.mark.parametrize("check", CHECKS)
def test_a_rewritten_answer_is_right_until_its_value_or_its_sign_changes(check):
    rng = random.Random(0)
    for _ in range(400):
        value = some_value(rng)
        reference, completion = reference_of(value, rng), completion_of(value, rng)
        assert check(completion, reference), (completion, reference)
        for other in (-value, value * 10, value + 1):
            assert not check(completion, reference_of(other, rng)), (completion, other)


@pytest.mark.parametrize("check", CHECKS)
def test_only_what_follows_closed_reasoning_counts(check):
    rng = random.Random(1)
    for _ in range(100):
        value = some_value(rng)
        right, wrong = completion_of(value, rng), completion_of(abs(value) + 1, rng)
        assert check(f"<think>{wrong}</think>\n{right}", str(value)), right
        assert not check(f"<think>{right}</think>\n{wrong}", str(value)), wrong
        assert not check(f"<think>{right}", str(value))


@pytest.mark.parametrize("hedge", HEDGES)
def test_a_hedge_is_wrong_whichever_of_its_guesses_is_right(hedge):
    rng = random.Random(2)
    for _ in range(3):
        value = some_value(rng)
        for completion in (hedge.format(value, value + 1), hedge.format(value + 1, value)):
            assert not any(check(completion, str(value)) for check in CHECKS), (completion, value)
