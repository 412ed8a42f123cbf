"""What a `trl` stage does when its rewards teach nothing."""

import pytest

from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import UsageError
from pipeline.rewards.functions import PythonReward
from pipeline.rewards.weighted import WeightedRewards
from pipeline.store.inputs import Builtin
from stages.trl.rewards import TRLRewards
from tests.stages.trl.test_trl import trl
from tests.support.small import recipe_of, run_here, write_rows

RULES = """
def constant(prompt, completion):
    return 1

async def first_only(completions, **_):
    return [1] + [float("nan")] * (len(completions) - 1)

def never(completions, **_):
    return [None] * len(completions)
"""


def run_grpo(folder, store, *rewards, rows=4):
    (folder / "rules.py").write_text(RULES)
    prompts = write_rows(folder / "prompts.jsonl", [{"question": "Hi?"}] * rows)
    args = {"max_steps": 2, "num_generations": 2, "max_completion_length": 2}
    grpo = trl("GRPOTrainer", prompts, args, reward=[f"rules.py:{name}" for name in rewards])
    return run_here(recipe_of(folder, grpo=grpo), store).stages["grpo"]


def test_tied_groups_are_warned_of_and_the_unscored_share_is_a_metric(store, tmp_path):
    stage = run_grpo(tmp_path, store, "constant", "first_only")
    assert (stage.metrics["unscored_share"], stage.metrics["unscored_share.first_only"]) == (0, 0.75)
    assert not any("tied" in notice for notice in stage.notices)
    assert any("every group was tied in steps 1 to 2" in each for each in run_grpo(tmp_path, store, "constant").notices)


def test_a_reward_that_scores_nothing_fails_the_stage(store, tmp_path):
    with pytest.raises(UsageError, match="no score to 100% of the completions"):
        run_grpo(tmp_path, store, "never")


def test_too_few_prompts_for_a_step_make_no_untrained_artifact(store, tmp_path):
    with pytest.raises(UsageError, match="took no step"):
        run_grpo(tmp_path, store, "constant", rows=1)


def test_where_a_judge_fails_no_other_reward_counts():
    def judge(samples):
        return [None if completion == "7!" else 0.5 for _, completion in samples]

    number = PythonReward(Builtin("number"))
    rewards = TRLRewards(WeightedRewards(["number", "judge"], [1, 1], [number, judge]))
    call = {"prompts": ["3 + 4?"] * 2, "completions": ["7", "7!"], "answer": ["7"] * 2}
    assert [function(**call) for function in rewards.for_trainer()] == [[1, None], [0.5, None]]
    shares = rewards.take_unscored_shares(ProcessGroup())
    assert shares == {"unscored_share": 0.5, "unscored_share.number": 0, "unscored_share.judge": 0.5}
