"""Users' reward functions, and the built-in ones."""

import pytest

from jobs.plan.plan import make_plan
from pipeline.core.errors import UsageError
from pipeline.data.rows import Prompt
from pipeline.rewards import builtin
from pipeline.rewards.functions import PythonReward
from pipeline.rewards.weighted import WeightedRewards
from pipeline.store.inputs import find_input
from tests.support.ranks import on_ranks
from tests.support.small import small_recipe, write_rows
from tests.support.stock import turns

SAMPLES = [(Prompt(turns("Two?"), {"wanted": 2}), "ab"), (Prompt(turns("Three?"), {"wanted": 3}), "abcd")]


@pytest.fixture
def function(tmp_path, trained):
    def load(source):
        (tmp_path / "rules.py").write_text(source)
        return PythonReward(find_input(f"{tmp_path}/rules.py:score", trained))

    return load


@pytest.mark.parametrize(
    "source",
    [
        "def score(prompt, completion, wanted):\n return len(completion) == wanted or None",
        "async def score(prompt, completion, wanted):\n return len(completion) == wanted or None",
        "def score(completions, wanted, **_):\n return [len(c) == w or None for c, w in zip(completions, wanted)]",
        "def score(completion, wanted):\n return len(completion) == wanted or None",
        "def score(completion, prompt):\n return (prompt, completion) == ('Two?', 'ab') or None",
        "def score(completions, rare=None):\n return [1, *rare[1:]]",
        "async def score(prompts, completions, **_):\n return [p == 'Two?' or None for p in prompts]",
    ],
)
def test_a_function_may_be_batched_or_async_and_may_not_apply(function, source):
    assert function(source)(SAMPLES) == [1, None]


def test_async_calls_overlap(function):
    source = "import asyncio\nboth = asyncio.Barrier(2)\nasync def score(p, c):\n"
    assert sorted(function(source + " return await asyncio.wait_for(both.wait(), 30)")(SAMPLES)) == [0, 1]


def test_a_batch_of_the_wrong_length_is_refused(function):
    with pytest.raises(UsageError, match="a list of 2 rewards"):
        function("def score(completions):\n return [1]")(SAMPLES)


@pytest.mark.parametrize("reward", ["10**400", "10**5000", "1e39", "float('nan')", "'1'"])
def test_a_reward_that_is_no_float32_is_refused(function, reward):
    with pytest.raises(UsageError, match="must return a finite number"):
        function(f"def score(prompt, completion):\n return {reward}")(SAMPLES)


@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_a_function_that_raises_shows_its_own_traceback_and_the_row(function, keyword):
    with pytest.raises(UsageError) as raised:
        function(f"{keyword} score(prompt, completion, wanted):\n return 1 / (3 - wanted)")(SAMPLES)
    assert all(part in str(raised.value) for part in ("line 2, in score", "1 / (3 - wanted)", "{'wanted': 3}"))
    assert "functions.py" not in str(raised.value)


@pytest.mark.parametrize(
    ("reward", "message"),
    [("rules.py:score", "parameter `wantde`.*wanted"), ("builtin:number", "`answer`"), ("builtin:numbr", "number")],
)
def test_a_plan_refuses_a_reward_whose_column_is_missing(data, trained, tmp_path, reward, message):
    (tmp_path / "rules.py").write_text("def score(prompt, completion, wantde, optional=None):\n return 1")
    path = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Two?", "wanted": 2}])
    reward = reward.replace("rules.py", f"{tmp_path}/rules.py")
    with pytest.raises(UsageError, match=message):
        make_plan(small_recipe(data, f"stages.ppo.reward={reward}", f"stages.ppo.data={path}"), trained)


def test_a_plan_refuses_an_answer_that_is_no_number_in_any_row(data, trained, tmp_path):
    path = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "How many?", "answer": each} for each in (0, "5 or 6")])
    with pytest.raises(UsageError, match="'5 or 6' is not a number"):
        make_plan(small_recipe(data, "stages.ppo.reward=builtin:number", f"stages.ppo.data={path}"), trained)


def sizes_of_groups(pg, source):
    samples = [sample for sample in SAMPLES for _ in range(3)]
    return [each["size"] for each in WeightedRewards(["size"], [1], [PythonReward(source)]).by_name(samples, pg, 1)]


@pytest.mark.slow
def test_a_batched_function_sees_whole_groups_on_any_number_of_ranks(tmp_path, trained):
    (tmp_path / "rules.py").write_text("def size(prompts, completions):\n return list(map(prompts.count, prompts))")
    assert on_ranks(2, sizes_of_groups, find_input(f"{tmp_path}/rules.py:size", trained)) == [[3] * 6] * 2


@pytest.mark.parametrize(
    ("name", "completion", "answer", "expected"),
    [
        ("number", "3 and 4 make $1,200.00.", "Add them.\n#### 1200", True),
        ("number", "It is 12, or else 13", 12, False),
        ("number", "It is 12", 12.0, True),
        ("number", "0", 0, True),
        ("number", "\N{MINUS SIGN}.5", "-1/2", True),
        ("number", "<think>12</think> I give up", "12", False),
        ("number", "<think>So it is 12", "12", False),
        ("number", r"\boxed{\frac{1}{2}}", "1/2", True),
        ("number", r"\boxed{\frac{1}{2}}", 2, False),
        ("number", r"\boxed{1{,}000}", 1000, True),
        ("number", "10^3", 3, False),
        ("number", "10^{3}", 10, False),
        ("number", "答案是42", 42, True),
        ("number", "So...42", 42, True),
        ("number", "12", None, None),
        ("number", "12", float("nan"), None),
        ("exact", "<think>Hm.</think> Paris\n", "Paris", True),
        ("exact", "Paris or Rome", "Paris", False),
        ("math", r"So $\boxed{\frac{\sqrt{2}}{2}}$.", r"\frac{1}{\sqrt{2}}", True),
        ("math", r"So $\boxed{x^2 + 2x}$.", "(x + 1)^2", False),
        ("math", "The answer is 0.5", "1/2", True),
        ("math", "The answer is 2x+1.", "2x+1", True),
        ("math", r"It is 2\sqrt{3}", "2", False),
        ("math", r"It is 2\sqrt{3}", r"\sqrt{12}", True),
        ("math", "(1, 2)", "(1, 2)", True),
        ("math", "She pays 18.9 dollars.", r"\$18.90", True),
        ("math", "So it is 7 (as expected).", "7", True),
    ],
)
def test_built_in_rewards_check_against_the_answer(name, completion, answer, expected):
    assert getattr(builtin, name)("", completion, answer) is expected


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("<think>\nHm.\n</think>\n\n4", True),
        ("4", False),
        ("<think></think>4", False),
        ("<think>Hm.</think>", False),
        ("<think>a</think>b<think>c</think>d", False),
    ],
)
def test_the_think_format_is_one_block_of_reasoning_and_then_an_answer(completion, expected):
    assert builtin.think_format("", completion) is expected
