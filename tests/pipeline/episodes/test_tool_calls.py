"""Users' tools and environments: TRL's form, their failures, and episodes that do not wait for each other."""

import random
import time
from pathlib import Path

import pytest

from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import UsageError
from pipeline.data.rows import Prompt
from pipeline.episodes.session import Session
from pipeline.rewards.functions import PythonReward
from pipeline.rewards.weighted import WeightedRewards
from pipeline.store import Store
from pipeline.store.inputs import find_input
from tests.support.episodes import SHOP, call, play, prepare, results_of, spec_with, toolbox_of

COUNTER = '''
class Counter:
    def reset(self, **kwargs) -> str | None:
        self.count = 0
        self.target = kwargs["target"]

    def add(self, step: int) -> int:
        """
        Add to the count.

        Args:
            step: How much.

        Returns:
            The new count.
        """
        self.count += step
        return self.count

    def get_reward(self) -> float:
        return float(self.count == self.target)

    def _helper(self): ...

    @property
    def is_done(self):
        raise RuntimeError


def counts(environments, **kwargs):
    return [environment.count for environment in environments if isinstance(environment, Counter)]


def from_keywords(completions, **kwargs):
    return [environment.count for environment in kwargs["environments"]]


def turns(completion, messages):
    return len(messages)


def turns_past(messages, target):
    return len(messages) - target


def make():
    return Counter()
'''
SANDBOX = """
events = []

class Sandbox(Shop):
    def __enter__(self):
        events.append("enter")

    def __exit__(self, *error):
        events.append("exit")

    def reset(self, item="fig"):
        return item.upper()

    def get_reward(self):
        events.append("reward")
"""
FAULTY = '''
import asyncio, sys, threading

gate = threading.Event()

def fail(how: str) -> str:
    """Fail.

    Args:
        how: How.
    """
    if how == "hang":
        gate.wait()
    if how == "exit":
        sys.exit("gone")
    if how == "stop":
        next(iter(()))
    if how == "raise":
        raise ValueError("no " * 10**5)
    return "fine"

async def fail_later(how: str) -> str:
    """Fail.

    Args:
        how: How.
    """
    while how == "hang" and not gate.is_set():
        await asyncio.sleep(0.001)
    return fail(how)
'''


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return spec_with("baton", tmp_path_factory.mktemp("baton"))


def gate_of(toolbox):
    [code] = toolbox.modules.values()
    return code.module.gate


@pytest.mark.parametrize("name", ["Counter", "make"])
def test_an_environment_in_trls_form_has_an_instance_for_each_episode(name, spec, tmp_path):
    toolbox = toolbox_of(tmp_path, COUNTER, name)
    scripts = [call("add", step=2) + call("add", step=3), "Done"], [call("add", step=4), "Done"], ["No"]
    runner, _, episodes = prepare(spec, toolbox, *scripts, columns={"target": 5})
    trajectories = runner.run(episodes)
    assert list(map(results_of, trajectories)) == [["2", "5"], ["4"], []]
    [schema] = trajectories[0].tools
    assert schema["function"]["parameters"]["properties"] == {"step": {"type": "integer", "description": "How much."}}

    names = ["counts", "from_keywords", "turns", "turns_past"]
    sources = [find_input(f"{tmp_path}/code.py:{name}", Store(tmp_path / "store")) for name in names]
    functions = [PythonReward(source, toolbox.modules) for source in sources]
    rewards = WeightedRewards(names, [1] * 4, functions).with_environment("Counter")
    scores = rewards.of_own([episode.sample for episode in episodes], ProcessGroup(), 2)
    assert [list(row.values()) for row in scores] == [[5, 5, 5, 0, 1], [4, 4, 4, -1, 0], [0, 0, 2, -3, 0]]
    assert not rewards.is_learned


def test_without_tools_a_reward_gets_the_datas_own_messages_or_else_the_exchange(tmp_path):
    (tmp_path / "code.py").write_text(COUNTER)
    reward = PythonReward(find_input(f"{tmp_path}/code.py:turns", Store(tmp_path / "store")))
    prompt = [{"role": "user", "content": "Hi"}]
    assert reward([(Prompt(prompt), "Ho"), (Prompt(prompt, {"messages": [1, 2, 3]}), "Ho")]) == [2, 3]


def test_a_rows_column_picks_from_a_dict_of_environments(spec, tmp_path):
    toolbox = toolbox_of(tmp_path, f"{COUNTER}{SHOP}\nALL = dict(count=Counter, shop=Shop)", "ALL")
    trajectory, _ = play(spec, toolbox, [call("price", item="nut"), "9"], columns={"environment": "shop"})
    assert ([tool["function"]["name"] for tool in trajectory.tools], results_of(trajectory)) == (["price"], ["9"])
    with pytest.raises(UsageError, match=r"no environment `shp`.*shop"):
        play(spec, toolbox, ["9"], columns={"environment": "shp"})


def test_every_part_of_an_environment_may_be_async(spec, tmp_path):
    toolbox = toolbox_of(tmp_path, SHOP.replace("def ", "async def "), "Shop")
    trajectory, _ = play(spec, toolbox, [call("price", item="nut"), "9"], columns={"Item": "nut"})
    assert trajectory.messages[0]["content"] == "How much? It is a nut."
    assert (results_of(trajectory), trajectory.environment_reward) == (["9"], 1)


@pytest.mark.parametrize("is_async", [False, True])
def test_an_environment_that_is_a_context_manager_is_exited_however_its_episode_ends(is_async, spec, tmp_path):
    source = SHOP + SANDBOX.replace("def __e", "async def __ae" if is_async else "def __e")
    toolbox = toolbox_of(tmp_path, source, "Sandbox")
    [code] = toolbox.modules.values()
    play(spec, toolbox, ["7"])
    with pytest.raises(UsageError, match="reset raised"):
        play(spec, toolbox, ["7"], columns={"item": None})
    runner, generator, episodes = prepare(spec, toolbox, ["A long answer"], burst=1)
    runner.start(episodes)
    while not generator.requests:
        runner.advance()
    runner.release()
    assert code.module.events == ["enter", "reward", "exit", "enter", "exit", "enter", "exit"]


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ("None", "None"),
        ("b'a'", "b'a'"),
        ("float('nan')", "nan"),
        ("{(1, 2): 3}", "{(1, 2): 3}"),
        ("9**9999", "Error: ValueError"),
        ("type('Odd', (), {'__str__': None})()", "Error: TypeError"),
    ],
)
def test_any_result_goes_back_as_text(result, text, spec, tmp_path):
    toolbox = toolbox_of(tmp_path, f'def odd():\n    """Be odd."""\n    return {result}', tools=["odd"])
    trajectory, _ = play(spec, toolbox, [call("odd"), "Done"])
    assert results_of(trajectory)[0].startswith(text)


def test_an_environment_stays_on_one_thread(spec, tmp_path):
    source = SHOP.replace("self.asked = []", "self.asked = []; self.db = sqlite3.connect(':memory:')")
    source = "import sqlite3" + source.replace("self.asked.append(item)", "self.db.execute('select 1')")
    trajectory, _ = play(spec, toolbox_of(tmp_path, source, "Shop"), [call("price", item="fig"), "7"])
    assert results_of(trajectory) == ["7"]


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ("<tool_call>{oops</tool_call>", "malformed"),
        ('<tool_call>{"name": "fail", "arguments": 3}</tool_call>', "malformed"),
        (call("fail", how="\ud802"), "malformed"),
        ("<tool_call>" + "[" * 3000 + "</tool_call>", "malformed"),
        (call("fial"), "no tool `fial`. The tools are fail, fail_later"),
        (call("fail", why="x"), "other parameters"),
        (call("fail", how="raise"), "ValueError: no no"),
        (call("fail", how="stop"), "StopIteration"),
        (call("fail", how="exit"), "SystemExit: gone"),
        (call("fail_later", how="exit"), "SystemExit: gone"),
    ],
    ids=lambda value: ascii(value[:50]),
)
def test_a_failed_call_goes_back_to_the_model(turn, message, spec, tmp_path):
    toolbox = toolbox_of(tmp_path, FAULTY, tools=["fail", "fail_later"])
    turns = [turn, call("fail_later", how=""), "Done"]
    trajectory, _ = play(spec, toolbox, turns, max_new_tokens=4000, max_length=9000)
    error, result = results_of(trajectory)
    assert error.startswith("Error: ")
    assert message in error
    assert len(error) < 600
    assert (result, trajectory.ending, trajectory.calls, trajectory.errors) == ("fine", "answer", 2, 1)


@pytest.mark.parametrize("tool", ["fail", "fail_later"])
def test_a_call_that_hangs_times_out(tool, spec, tmp_path):
    toolbox = toolbox_of(tmp_path, FAULTY, tools=[tool], tool_timeout="0.05s")
    runner, generator, episodes = prepare(spec, toolbox, [call(tool, how="hang"), "Done"], burst=400)
    runner.start(episodes)
    advances = 0
    while not episodes[0].ended:
        runner.advance()
        advances += 1
    gate_of(toolbox).set()
    assert results_of(episodes[0].trajectory) == [f"Error: `{tool}` timed out."]
    assert advances <= len(generator.requests) + 2  # It did not spin.


def test_a_late_call_has_timed_out_even_if_it_has_ended_when_the_runner_looks(tmp_path):
    toolbox = toolbox_of(tmp_path, FAULTY, tools=["fail"], tool_timeout="0.01s")
    calling = Session(toolbox, Prompt([])).call({"name": "fail", "arguments": {"how": "hang"}})
    pending = next(calling)
    time.sleep(0.02)
    gate_of(toolbox).set()
    pending.future.result()
    with pytest.raises(StopIteration, match="timed out"):
        next(calling)


def test_a_call_that_still_hangs_does_not_keep_the_working_directory(spec, tmp_path):
    toolbox = toolbox_of(tmp_path, FAULTY, tools=["fail"], tool_timeout="0.2s")
    play(spec, toolbox, [call("fail", how="hang"), "Done"])
    directory = Path.cwd()
    gate_of(toolbox).set()
    assert directory != tmp_path


@pytest.mark.parametrize("tool", ["fail", "fail_later"])
def test_a_slow_tool_holds_up_only_its_own_episode(tool, spec, tmp_path):
    toolbox = toolbox_of(tmp_path, FAULTY, tools=[tool])
    scripts = [call(tool, how="hang"), "Slow"], [call(tool, how=""), call(tool, how=""), "Quick"]
    runner, _, (slow, quick) = prepare(spec, toolbox, *scripts)
    runner.start([slow, quick])
    runner.finish([quick])
    assert not slow.ended
    gate_of(toolbox).set()
    runner.finish([slow])
    runner, _, unhindered = prepare(spec, toolbox, *scripts)
    assert runner.run(unhindered) == [slow.trajectory, quick.trajectory]


def test_any_text_of_the_models_leaves_a_well_formed_trajectory(tmp_path):
    pieces = ["<tool_call>", "</tool_call>", "<think>", "</think>", "\n", "{", "}", "[", "]", "null", '"x"', "é"]
    pieces += ['{"name": "price"', ', "arguments": ', '{"item": "fig"}}', call("price", item="fig"), "<|im_start|>"]
    rng = random.Random(0)
    toolbox = toolbox_of(tmp_path, SHOP, "Shop", max_turns=3)
    for template in ("baton", "qwen3"):
        spec = spec_with(template, tmp_path / template)
        texts = [["".join(rng.choices(pieces, k=rng.randrange(7))) for _ in range(3)] for _ in range(60)]
        scripts = [[[*spec.chat.raw(text, False), spec.stop_ids[0]] for text in turns] for turns in texts]
        runner, _, episodes = prepare(spec, toolbox, *scripts)
        for trajectory, script in zip(runner.run(episodes), scripts, strict=True):
            assert trajectory.sampled_ids == [token for turn in script[: trajectory.turns] for token in turn]


def test_tools_that_nearly_always_fail_stop_the_run_at_the_users_line(spec, tmp_path):
    toolbox = toolbox_of(tmp_path, SHOP, "Shop")
    broken, sound = [call("price", item="pea"), "?"], [call("price", item="fig"), "7"]
    runner, _, episodes = prepare(spec, toolbox, *[broken] * 8)
    with pytest.raises(UsageError, match=r"(?s)8 of the last 8.*KeyError: 'pea'.*code.py\", line 14, in price"):
        runner.run(episodes)
    for scripts in ([broken] * 8 + [sound], [["<tool_call>?</tool_call>", "?"]] * 9):
        runner, _, episodes = prepare(spec, toolbox, *scripts)
        assert all(trajectory.finished for trajectory in runner.run(episodes))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("self.asked = []", "1 / 0", r"(?s)Shop.reset raised ZeroDivisionError.*code.py\", line 4.*The row"),
        ('f" It is a {item}."', "3", "must return text or None"),
        ("len(self.asked)", "float('nan')", "must return a finite number"),
        ("def reset", "def start", "has no `reset`"),
        ("item: str", "item", "Shop.price cannot be a tool.*missing a type hint"),
    ],
)
def test_a_broken_environment_is_named(old, new, message, spec, tmp_path):
    with pytest.raises(UsageError, match=message):
        play(spec, toolbox_of(tmp_path, SHOP.replace(old, new), "Shop"), ["7"])
