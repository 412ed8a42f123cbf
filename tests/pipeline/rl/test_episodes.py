"""Training on episodes of several turns: which tokens count, and that ranks, timing and resumes change nothing."""

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig
from transformers.utils import get_json_schema

from jobs.run.launcher import WorkerDied
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import UsageError
from pipeline.data.default_templates import DEFAULT_CHAT_TEMPLATE, END_OF_TURN, TURN_TOKENS
from pipeline.rl.shares import own_share
from pipeline.rl.task import RLTask
from pipeline.store import Store
from stages.ppo import task as ppo
from tests.support.command import here_json
from tests.support.ranks import on_ranks
from tests.support.resuming import assert_same_bits, run_until_step
from tests.support.rl import rl_recipes
from tests.support.small import (
    copy_of,
    distance,
    history,
    on_deepspeed,
    recipe_of,
    run_here,
    run_stages,
    snapshot,
    tensors,
    write_rows,
)
from tests.support.spying import record_argument
from tests.support.stock import stock_model
from tests.support.templates import template_tokenizer
from tests.support.vllm_server import serving_vllm

ENVIRONMENT = '''
import random
import time

class Unscored:
    def reset(self, hint="", **row):
        self.steps = []
        return hint

    def go(self, way: str) -> str:
        """Go.

        Args:
            way: Where.
        """
        time.sleep(random.SystemRandom().random() / 200)
        self.steps.append(way)
        return "dark"

class Maze(Unscored):
    def get_reward(self):
        return self.steps.count("a")

def brief(completion):
    return -len(completion)

def rank(completions, number):
    pairs = list(zip(number, completions))
    return [sum(task == other and rival < completion for other, rival in pairs) for task, completion in pairs]
'''
# Single tokens, so that a few steps teach a model to call the tool.
PIECES = ['<tool_call>\n{"name": "go", "arguments": {"way": "', '"}}\n</tool_call>']
TEMPLATES = {"baton": DEFAULT_CHAT_TEMPLATE, "qwen3": "qwen3"}


def demonstration(ways, tools):
    messages = [{"role": "user", "content": "Go on."}]
    for way in ways:
        call = {"type": "function", "function": {"name": "go", "arguments": {"way": way}}}
        messages += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "dark"}]
    return {"messages": [*messages, {"role": "assistant", "content": ways[-1]}], "tools": tools}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has the environment, its prompts, and a store with a model for each template that calls its tool."""
    folder = tmp_path_factory.mktemp("maze")
    (folder / "maze.py").write_text(ENVIRONMENT)
    write_rows(folder / "tasks.jsonl", [{"prompt": "Go on.", "number": number} for number in range(12)])
    module = {}
    exec(compile(ENVIRONMENT, folder / "maze.py", "exec"), module)
    tools = [get_json_schema(module["Maze"]().go)]
    write_rows(folder / "demos.jsonl", [demonstration(ways, tools) for ways in ("ab", "ba", "aa", "b")])
    stages = {}
    for name, template in TEMPLATES.items():
        tokenizer, _ = template_tokenizer(template)
        if name == "baton":
            tokenizer.add_special_tokens({"additional_special_tokens": TURN_TOKENS})
        system_prompt = tokenizer.apply_chat_template(
            demonstration("a", tools)["messages"], tools=tools, tokenize=False
        )
        lines = [line for line in system_prompt.split("Go on.")[0].replace("<|", "\n").splitlines() if len(line) > 30]
        tokenizer.add_tokens([*PIECES, *(line.rpartition("|>")[2] for line in lines)])
        stock_model(folder / name, tokenizer=tokenizer, max_position_embeddings=512, initializer_range=0.05)
        stop = tokenizer.convert_tokens_to_ids(END_OF_TURN if name == "baton" else "<|im_end|>")
        GenerationConfig(eos_token_id=[stop]).save_pretrained(folder / name)
        stages[name] = {"kind": "sft", "from": str(folder / name), "data": "demos.jsonl"}
        stages[name] |= {"steps": 60, "batch_size": 4, "lr": 0.02}
    run_here(recipe_of(folder, **stages), Store(folder / "store"))
    return folder


@pytest.fixture
def new_store(folder, tmp_path_factory):
    return lambda: copy_of(Store(folder / "store"), tmp_path_factory.mktemp("store"))


@pytest.fixture
def recipe(folder):
    defaults = {"from": "small/qwen3", "environment": "maze.py:Maze", "max_new_tokens": 12, "max_turns": 4}
    return rl_recipes(folder, steps=1, batch_size=6, grpo={"batch_size": 3, "group_size": 4}, **defaults)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("kind", ["ppo", "grpo", "distill"])
def test_training_sees_each_turn_after_the_ids_that_it_was_sampled_after(kind, template, recipe, folder, new_store):
    keys = {"from": f"small/{template}"}
    if kind == "distill":
        keys["teacher"] = str(folder / template)
    run_here(recipe(kind, **keys), store := new_store())
    [step] = history(store, "rl")
    assert step["turns"] > 2
    assert step["tool_calls"] > 1
    assert step["ratio_gap"] < 1e-4
    assert abs(step.get("kl", 0)) < 1e-3
    [episode, *_] = here_json("rollouts", "small/rl", store=store)
    assert [message["role"] for message in episode["messages"][:4]] == ["user", "assistant", "tool", "assistant"]


def test_a_vllm_server_samples_later_turns_while_the_policy_trains(recipe, new_store, tmp_path):
    store = new_store()
    with serving_vllm(snapshot(store, "qwen3").folder) as server:
        run_here(recipe("ppo", steps=3, lag=1, generator={"vllm": server.url, "folder": str(tmp_path)}), store)
    steps = history(store, "rl")
    assert all(step["turns"] > 2 for step in steps)
    assert steps[0]["ratio_gap"] < 1e-4


def test_an_episodes_return_reaches_its_earlier_rows_and_counts_no_tool_token(recipe, new_store, rollouts, monkeypatch):
    seen, gae = [], ppo.gae

    def without_a_critic(rewards, values, *rest):
        returns = gae(rewards, 0 * values, *rest)
        seen.append((rewards, returns))
        return returns

    monkeypatch.setattr(ppo, "gae", without_a_critic)
    run_here(recipe("ppo", gamma=0.5, kl_coef=0), store := new_store())
    [rollout], [(rewards, returns)] = rollouts, seen
    assert max(len(episode.trajectory.rows) for episode in rollout.episodes) > 1
    tokenizer = AutoTokenizer.from_pretrained(snapshot(store, "qwen3").folder)
    targets = [token for row in rollout.layout.sequences for token in row.ids[row.loss_positions + 1]]
    assert "dark" not in tokenizer.decode(targets)
    assert len(targets) == len(returns)
    lengths = rollout.layout.lengths.tolist()
    for episode_rewards, episode_returns in zip(rewards.split(lengths), returns.split(lengths), strict=True):
        discounts = 0.5 ** torch.arange(len(episode_returns)).flip(0)
        torch.testing.assert_close(episode_returns, episode_rewards[-1] * discounts)


def test_distillation_holds_out_some_of_the_tasks_that_share_a_prompt(recipe, folder, new_store):
    run_here(recipe("distill", teacher=str(folder / "qwen3"), held_out=0.5), store := new_store())
    assert history(store, "rl")[0]["held_out_teacher_kl"] > 1


def test_gspo_has_one_ratio_for_all_of_an_episodes_rows_however_small_the_micro_batch(recipe, new_store, monkeypatch):
    micro_batches = record_argument(monkeypatch, RLTask, "_policy_loss", -2)
    run_here(recipe("grpo", "resources.micro_batch=1", loss="gspo"), new_store())
    segments = [segment for micro_batch in micro_batches for segment in micro_batch]
    assert len(segments) == 12
    assert max(len(segment.sequences) for segment in segments) > 1


@pytest.mark.parametrize(("environment", "truncated"), [("Maze", False), ("Unscored", True)])
def test_max_turns_truncates_an_episode_unless_its_environment_scores_it(environment, truncated, recipe, new_store):
    keys = {"environment": f"maze.py:{environment}", "reward": "maze.py:brief", "max_turns": 1, "steps": 3}
    notices = run_here(recipe("grpo", **keys), store := new_store()).stages["rl"].notices
    step = history(store, "rl")[0]
    assert step["ended_by_max_turns"] > 0.8
    assert (step["eos_share"] < 0.2) == truncated
    assert any("ended within `max_turns`" in notice for notice in notices) == truncated


def test_a_row_whose_reset_fills_the_context_is_left_out_unless_all_do(recipe, new_store, rollouts, tmp_path):
    long = {"prompt": "Go on.", "hint": "x" * 600}
    some = write_rows(tmp_path / "some.jsonl", [long, {"prompt": "Go on."}])
    run_here(recipe("grpo", data=str(some), batch_size=1, steps=2), new_store())
    assert [len(rollout.episodes) for rollout in rollouts] == [4, 4]
    with pytest.raises(UsageError, match="raise `max_length`"):
        run_here(recipe("grpo", data=str(write_rows(tmp_path / "all.jsonl", [long]))), new_store())


def test_it_resumes_to_the_same_bits_whatever_order_the_tools_answer_in(recipe, new_store):
    run_here(three_steps := recipe("ppo", steps=3), unbroken := new_store())
    run_until_step(ProcessGroup(), three_steps, store := new_store(), "rl", 1)
    assert run_here(three_steps, store).stages["rl"].resumed_from == 1
    assert_same_bits(store, unbroken, ["rl"])


@pytest.mark.slow
def test_a_kill_resumes_to_the_same_bits_and_two_ranks_learn_what_one_does(recipe, new_store):
    keys = {"steps": 3, "checkpoint_every": 1, "reward": "maze.py:rank", "resample_tied": True}
    run_here(recipe("grpo", **keys), alone := new_store())
    sharded = recipe("grpo", *on_deepspeed(3), **keys)
    on_ranks(2, run_stages, sharded, unbroken := new_store())
    assert [step["score"] for step in history(unbroken, "rl")] == [step["score"] for step in history(alone, "rl")]
    assert distance(tensors(unbroken, "rl"), tensors(alone, "rl")) < 1e-5
    with pytest.raises((WorkerDied, RuntimeError)):  # The other rank may be first, with a broken connection.
        on_ranks(2, run_until_step, sharded, store := new_store(), "rl", 2, True)
    assert on_ranks(2, run_stages, sharded, store)[0].stages["rl"].resumed_from == 1
    assert_same_bits(store, unbroken, ["rl"])


@pytest.mark.parametrize(
    ("groups", "can_split", "expected"),
    [
        ("ab", True, ["aaaa", "bbbb"]),
        ("abc", True, ["aaaacc", "bbbbcc"]),
        ("abc", False, ["aaaacccc", "bbbb"]),
        ("a", False, ["aaaa", ""]),
    ],
)
def test_a_group_stays_on_one_rank_unless_that_leaves_another_idle(groups, can_split, expected):
    shares = [own_share(len(groups), 4, ProcessGroup(rank, 2), can_split) for rank in range(2)]
    assert ["".join(groups[index // 4] for index in share) for share in shares] == expected
    assert sorted(shares[0] + shares[1]) == list(range(4 * len(groups)))
