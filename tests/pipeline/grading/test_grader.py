"""What the grader accepts, case by case."""

import pytest

from pipeline.grading.grader import is_equivalent, is_exact, is_right, is_same_number
from pipeline.grading.references import BadAnswer
from pipeline.rewards import builtin

NUMERIC_CHECKS = (is_same_number, is_equivalent, is_right)


def verdicts(checks, completion, answer):
    return {check(completion, answer) for check in checks}


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        ("Five boxes hold 40 pens.\nA: 40", "40"),
        ("The tile covers 36 cm^2", "36"),
        (r"It covers $36 \text{ m}^{2}$.", "36"),
        ("It falls at 9.8 m/s²", "9.8"),
        ("It sails at 12 km/h", "12"),
        ("It weighs 5kg.", "5 kilograms"),
        (r"\boxed{72,\!500}", "72500"),
        (r"\boxed{3\frac{1}{4}}", "3.25"),
        (r"\boxed{\dfrac34}", "0.75"),
        (r"\boxed{x = -6}", "-6"),
        (r"\boxed{45^\circ}", "45"),
        (r"\boxed{18} in 7 days", "18"),
        (r"\boxed{17}. That was careless, and the sum gives \boxed{18}", "18"),
        ("2½ cups", "2.5"),
        ("It is 2 1/2.", "5/2"),
        ("It is 0,375", "0.375"),
        ("It is 0.375", "0,375"),
        ("It is 12.5", "12,5"),
        ("1.234,5 €", "1\N{NARROW NO-BREAK SPACE}234,5"),
        ("₹12,34,567", "1'234'567"),
        ("It costs R$12,50", "CHF 12.50"),
        ("About 1.5 million", "1500000"),
        (r"$2.5 \times 10^{-3}$", "2,5E-03"),
        ("It is 25%", "0.25"),
        ("It is 25", "25 %"),
        ("It is 1/3", 1 / 3),
        ("It is 0.3", 0.1 + 0.2),
        ("It is 0.3", str(0.1 + 0.2)),
        ("It is negative 4.", "-4"),
        ("It is 18, not 5.", "18"),
        ("She has 18 eggs (9 * 2).", "18"),
        ("The answer is 2 times 9, or 18.", "18"),
        ("He owes -$ 18", "-18"),
        (r"\boxed{- 18}", "-18"),
        ("The answer is 30 eggs in 6 nests.", "30"),
        ("The answer is 18, since 9 eggs fetch $2 each.", "18"),
        ("The answer is 3 + 4 = 7.", "7"),
        ("The answer is 5. Wait, that leaves 7.", "7"),
        ("Answer: 3 cars have 4 wheels each. That makes 12.", "12"),
        ("Answer: 12\nEach of the cars has 4.", "12"),
        ("#### Step 1\nAdd 3 to 4 to get 7", "7"),
        ("That is 90 minutes or 1.5 hours", "1.5"),
        ("It is 1/2 or 0.5", "0.5"),
        ("After day 5, 18 remain", "18"),
        ("9 * 2 -> 18", "18"),
        ("So it is 7 (as expected)!", "7"),
        ("It is 7", r"Adding $3$ and $4$ gives $\boxed{7}$."),
        ("答案是-42。", -42),
        ("答案是负42。", -42),
        (r"\boxed{\frac{1}{3} \approx 0.33}", r"\frac{1}{3}"),
        (r"\boxed{\frac{1}{3} \approx 0.33}", "0.33"),
        (r"The probability is $\frac{1}{3} \approx 0.333$.", "1/3"),
        ("So the population is 12 million.", "12"),
        ("$1.5 Million", "1500000"),
        ("Therefore, she makes **$18** over 2 weeks.", "18"),
        ("Answer:\n- 18 dollars", "18"),
        (r"\begin{align*} 9 \cdot 2 &= 18 \end{align*}", "18"),
        (r"\boxed{\ 18\ }", "18"),
        (r"\boxed{18 \text{ (dollars)}}", "18"),
    ],
)
def test_a_number_is_accepted_however_it_is_written(completion, answer):
    assert verdicts(NUMERIC_CHECKS, completion, answer) == {True}


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        (r"\boxed{72,\!500}", "500"),
        (r"\boxed{3\frac{1}{4}}", "7.75"),
        (r"\boxed{\sqrt{13}}", "13"),
        (r"It is 2\sqrt{3}", "2"),
        ("It is 2√3", "3"),
        ("It is 4π", "4"),
        ("It is 4x", "4"),
        (r"\boxed{4!}", "4"),
        ("It is 10²", "102"),
        ("10^3", "3"),
        ("10^{3}", "10"),
        ("It is 2 + 3", "3"),
        ("So x > 8", "8"),
        (r"So $x \leq 8$", "8"),
        ("It is ±8", "8"),
        ("It is (4, 9)", "9"),
        ("It is 0,375", "375"),
        ("It is 1/0", "0"),
        ("It is 1.2.3", "3"),
        ("At 3:30", "30"),
        ("It weighs 1.5 kg", "5 kg"),
        ("It weighs 5 g", "5 kg"),
        ("It is 5", "5 million"),
        ("It is 5 billion", "5 million"),
        (r"\boxed{12 \approx 13.0}", "12"),
        ("It is **12** or 13 after 2 days", "12"),
        ("It is not **12** after 2 days", "12"),
        ("Not 18.", "18"),
        ("It is 0.25%", "25%"),
        ("It is 0.0000002", "0.0000001"),
        ("It is 0.33", "1/3"),
        ("It is not 5", "5"),
        ("#### - 5", "5"),
        ("The answer is 5 to 6.", "5"),
        ("It is 5 eggs, or 6", "6"),
        ("#### --5", "-5"),
        (r"It is 12, so \boxed{13}", "12"),
        ("9" * 5000, "9"),
    ],
    ids=lambda text: text[:30],
)
def test_no_part_of_a_number_or_an_expression_is_taken_for_the_answer(completion, answer):
    assert verdicts(NUMERIC_CHECKS, completion, answer) == {False}


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        (r"So $\boxed{\frac{\sqrt{2}}{2}}$.", r"\frac{1}{\sqrt{2}}", True),
        (r"So $\boxed{x^2 + 2x}$.", "(x + 1)^2", False),
        ("The answer is **1 + 2x**.", "2x+1", True),
        ("Let $x$ be the side. It is then xy + 1", "1 + xy", True),
        (r"The final answer is $2\sqrt{3}$. I hope it is correct.", r"\sqrt{12}", True),
        ("It is 2√3 cm", r"\sqrt{12}", True),
        ("It is\n\\[\n\\frac{\\pi}{2}\n\\]", "π/2", True),
        (r"\boxed{2^{10}}", "1024", True),
        ("A: 2", r"\sqrt{4}", True),
        ("It is (3, 8)", "(3, 8)", True),
        ("It is (3, -8)", "(3, 8)", False),
        (r"\boxed{\frac{3}{5}}", r"-\frac{3}{5}", False),
        ("So z < 2", "z < 2", True),
        ("So z > 2", "z < 2", False),
        (r"\boxed{2, 1}", "1,2", True),
        (r"$\boxed{-1}$ and $\boxed{\sqrt2}$", r"\sqrt{2}, -1", True),
        ("It is 2x or 3x", "3x", False),
        ("It is 2", "2ab", False),
        (r"\boxed{\text{(B)}}", "B", True),
        (r"\boxed{\text{Neil}}", r"\text{Line}", False),
        (r"\boxed{\sin x}", "x", False),
        (r"\boxed{2 i}", "i", False),
        (r"\boxed{n!}", "n", False),
        (r"\boxed{n}", "n!", False),
        (r"\boxed{ba}", "ab", True),
        (r"\boxed{\sqrt{2} \approx 1.41}", r"\sqrt{2}", True),
        (r"\boxed{6-5i}", "6 - 5i", True),
        (r"\boxed{-2, 1}", "1,-2", True),
        (r"\boxed{2,1}", "1,2", True),
        (r"\boxed{-q+p}", "p - q", True),
        (r"\boxed{52_{8}}", "52_8", True),
        (r"\boxed{52_9}", "52_8", False),
        ("It takes 3 hours 20 minutes.", "3 hours 20 minutes", True),
        ("It takes 2 hours 20 minutes.", "3 hours 20 minutes", False),
        pytest.param(r"\boxed{" + "0+" * 600 + "x^2}", "x^2", False, id="too long to parse"),
        (r"\boxed{\text{July 20}}", r"\text{June 20}", False),
        (r"\boxed{4:30 \text{ p.m.}}", r"\text{4:30 p.m.}", True),
    ],
)
def test_expressions_are_compared_as_mathematics(completion, answer, expected):
    assert verdicts((is_equivalent, is_right), completion, answer) == {expected}


@pytest.mark.parametrize(
    ("completion", "chosen"),
    [
        ("The answer is (B) Paris.", ["B"]),
        ("B. Paris", ["B"]),
        (r"\boxed{\textbf{(B)}\ 12}", ["B"]),
        ("The answer is (C) Hepatitis B.", ["C"]),
        ("C. Vitamin B", ["C"]),
        ("A) is too small.\nB) is too large.\nThat leaves C.", ["C"]),
        ("The answer is A and B.", []),
        ("A, B, C, D", []),
        ("Yes, it is.", ["yes"]),
        ("No, it can't.", ["no"]),
    ],
)
@pytest.mark.parametrize("check", [is_equivalent, is_right])
def test_a_choice_is_the_label_that_opens_the_answer(check, completion, chosen):
    assert [choice for choice in (*"ABCD", "yes", "no") if check(completion, choice)] == chosen


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("It is written in F#", "F", False),
        ("It is written in C#", "C++", False),
        ("It is written in **C++**.", "C++", True),
        ("Her blood is A-", "A+", False),
        ("यह कील", "काल", False),
        ("यह काल।", "काल", True),
        ("यह काल", "ल", False),
        ("เขาชอบข้าว", "ขาว", False),
        ("首都是东京。", "东京", True),
        ("首都不是东京。", "东京", False),
        ("At the cafe\N{COMBINING ACUTE ACCENT}", "Café", True),
        ("At the cafe", "Café", False),
        ("Rome or Oslo", "Oslo", False),
        ("It isn't Oslo", "Oslo", False),
        ("It is non-toxic", "toxic", False),
        ("The answer is Oslo. It is far from Rome.", "Oslo", True),
        ("The answer is Oslo. It is far from Rome.", "Rome", False),
        ("The answer is St. Louis.", "St Louis", True),
        ("<answer>Oslo</answer>", "Oslo", True),
        ("It ran 1939-1943", "1914-1918", False),
        ("On 2020-02-01", "2020-01-02", False),
        ("At 3:30.", "3:30", True),
        ("It is 12", "12 Angry Men", False),
        ("It is 5", "5 apples", True),
        ("It is 5 pears", "5 apples", False),
        ("There are 8 in total", "8 legs", True),
        ("It's Paris! 😊", "Paris", True),
        ("I don't think it's Paris", "Paris", False),
        (r"\boxed{\text{West Virginia}}", "Virginia", False),
        (r"\boxed{1939-1943}", "1914-1918", False),
        ("At 10 pm", "10 AM", False),
    ],
)
def test_signs_symbols_and_vowel_marks_count_in_words(completion, answer, expected):
    assert is_right(completion, answer) is expected


@pytest.mark.parametrize(
    ("completion", "named"),
    [
        ("Virginia", ["Virginia"]),
        ("In Virginia.", ["Virginia"]),
        ("Probably Virginia", ["Virginia"]),
        ("Therefore Virginia", ["Virginia"]),
        ("It is St. Virginia", []),
        ("It is Mount Virginia", ["Virginia"]),
        ("It was written by Mary Virginia.", ["Virginia"]),
        ("It's the state of Virginia.", ["Virginia"]),
        ("He left Ohio. Virginia", ["Virginia"]),
        ("Richmond, Virginia", ["Virginia"]),
        ("it is virginia", ["Virginia"]),
        ("West Virginia", ["West Virginia"]),
        ("It is in West **Virginia**.", ["West Virginia"]),
        ("The answer is West Virginia. It is hilly.", ["West Virginia"]),
        ("it is west virginia", ["West Virginia"]),
        ("The Commonwealth of Virginia", ["Virginia"]),
        ("New Virginia", []),
        ("Ohio-Virginia", []),
        ("Ohio and Virginia", []),
        ("Ohio, Utah, Virginia", []),
        ("Ohio is larger than Virginia", []),
        ("Virginia is the state.", ["Virginia"]),
        ("**West Virginia** was the last state to leave Ohio.", ["West Virginia"]),
        ("Virginia is the Ohio", ["Virginia"]),
        ("Virginia is the state, or it is Utah", []),
        ("Virginia is the largest but the oldest is Ohio", ["Ohio"]),
        ("Virginia is not the state", []),
        ("Virginia is the wrong answer", []),
        ("It is the state of Ohio", ["Ohio"]),
    ],
)
@pytest.mark.parametrize("check", [is_equivalent, is_right])
def test_a_name_does_not_count_within_another_and_a_completion_gives_only_one(check, completion, named):
    assert [name for name in ("Virginia", "West Virginia", "Ohio", "Utah") if check(completion, name)] == named


@pytest.mark.parametrize(
    ("question", "completion", "named"),
    [
        ("What is the capital of France?", "Paris is the capital of France.", ["Paris"]),
        ("Of which country is Paris the capital?", "Paris is the capital of France.", ["France"]),
        ("Is it Paris or France?", "Paris is the answer.", ["Paris"]),
        ("A) Paris B) France", "A is the correct option.", ["A"]),
        ("A) Paris B) France", "Option A", ["A"]),
    ],
)
def test_a_name_that_opens_the_answer_counts_unless_it_is_the_topic_of_the_question(question, completion, named):
    answers = ("Paris", "France", "A")
    assert [answer for answer in answers if is_right(completion, answer, question)] == named
    assert [answer for answer in answers if builtin.math(question, completion, answer)] == named


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("<think>Hm.</think> Oslo\n", "Oslo", True),
        ("<think>Oslo", "Oslo", False),
        ("oslo", "Oslo", False),
        ("It is Oslo", "Oslo", False),
        ("Add them.\n#### 7", "3 and 4.\n#### 7", True),
        ("Cafe\N{COMBINING ACUTE ACCENT}", "Café", True),
        ("12", 12.0, True),
    ],
)
def test_an_exact_answer_is_the_whole_completion(completion, answer, expected):
    assert is_exact(completion, answer) is expected


@pytest.mark.parametrize("answer", ["02-Jan", "Mai 25", "Jan-50", "01.02.2024", "1/2/2024"])
@pytest.mark.parametrize("check", [is_same_number, is_equivalent])
def test_a_number_that_a_spreadsheet_turned_into_a_date_is_refused(check, answer):
    with pytest.raises(BadAnswer, match="is a date"):
        check("25", answer)


@pytest.mark.parametrize("answer", [None, float("nan"), " "])
def test_no_check_applies_to_a_row_without_an_answer(answer):
    assert verdicts((is_exact, *NUMERIC_CHECKS), "12", answer) == {None}


@pytest.mark.parametrize("answer", ["(9)", "(1,250.00)", "9-", "#REF!", "#¡DIV/0!", "#NV", "#####", "1,23457E+11", [9]])
@pytest.mark.parametrize("check", NUMERIC_CHECKS)
def test_an_answer_that_may_mean_two_things_or_nothing_is_refused(check, answer):
    with pytest.raises(BadAnswer):
        check("9", answer)
