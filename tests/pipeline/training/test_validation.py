"""Held-out losses, schedules, and the cache of encoded examples."""

import json
import math

import pytest

from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import UsageError
from pipeline.data import examples
from pipeline.data.rows import Conversation, Ranking
from pipeline.io import cache
from tests.support.command import here, here_json
from tests.support.ranks import on_ranks
from tests.support.resuming import run_until_step
from tests.support.small import (
    checksums,
    history,
    on_deepspeed,
    recipe_of,
    run_here,
    run_stages,
    small_recipe,
    snapshot,
    write_rows,
)
from tests.support.stock import turns

CHATS = [turns(f"Question {index}?", f"The fox {index * 7919 % 1000}.") for index in range(40)]


def sft(folder, *overrides, chats=CHATS, **settings):
    write_rows(folder / "chats.jsonl", [{"messages": messages} for messages in chats])
    return recipe_of(
        folder, *overrides, sft={"from": "small/sft:v1", "data": "chats.jsonl", "batch_size": 4} | settings
    )


def test_held_out_rows_are_not_trained_on_and_their_loss_is_that_of_evaluate_chat(store, tmp_path):
    held_out = [messages for messages in CHATS if Conversation(messages).split_point < 0.3]
    path = write_rows(tmp_path / "held-out.jsonl", [{"messages": messages} for messages in held_out])
    status = run_here(sft(tmp_path, held_out=0.3, evaluate={"chat": str(path), "every": 3}), store).stages["sft"]
    steps, weights = history(store, "sft"), checksums(store, "sft")
    assert [step["step"] for step in steps if "held_out_loss" in step] == sorted({*range(3, len(steps), 3), len(steps)})
    assert status.metrics["held_out_loss"] == pytest.approx(status.metrics["chat.loss"], abs=1e-5)
    assert here_json("eval", "small/sft", "--chat", path, store=store)["chat.loss"] == status.metrics["chat.loss"]

    run_here(sft(tmp_path, chats=[messages for messages in CHATS if messages not in held_out]), store)
    assert checksums(store, "sft") == weights


def test_a_prompt_is_on_one_side_whatever_its_system_prompt_replies_or_layout():
    system = {"role": "system", "content": "Be brief."}
    rows = [Conversation(turns("Q  one", "A")), Conversation([system, *turns("Q one\n", "B", "More", "C")])]
    assert len({row.split_point for row in [*rows, Ranking(turns("Q one"), ["A", "B"], [1, 0])]}) == 1


def test_a_split_with_an_empty_side_is_refused(store, tmp_path):
    with pytest.raises(UsageError, match="holds out 0 of the 40 rows"):
        run_here(sft(tmp_path, held_out=1e-9), store)


def test_overfitting_is_reported_and_best_keeps_the_lowest_held_out_loss(store, tmp_path):
    settings = {"held_out": 0.5, "epochs": 50, "lr": 0.02}
    assert "has overfitted" in " ".join(run_here(sft(tmp_path, **settings), store).stages["sft"].notices)
    lowest = min(step.get("held_out_loss", math.inf) for step in history(store, "sft"))
    best = run_here(sft(tmp_path, **settings, best="held_out_loss"), store).stages["sft"]
    assert best.metrics["held_out_loss"] == lowest


@pytest.mark.slow
def test_preference_stages_validate_alike_on_one_rank_and_on_two_under_zero_3(data, store):
    block = {"from": "small/sft:v1", "data": "rankings.jsonl", "steps": 2, "batch_size": 3, "held_out": 0.3}
    alone = run_here(recipe_of(data, reward=block, dpo=block), store).stages
    sharded = on_ranks(
        2,
        run_stages,
        recipe_of(
            data, "name=two", *on_deepspeed(3), reward=block | {"max_length": 64}, dpo=block | {"max_length": 64}
        ),
        store,
    )[0].stages
    for name in ("reward", "dpo"):
        assert sharded[name].state == "done"
        for metric in ("held_out_loss", "held_out_accuracy"):
            assert sharded[name].metrics[metric] == pytest.approx(alone[name].metrics[metric], abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "constant", "warmup_steps": 2}, [0.5, 1, 1, 1, 1]),
        ({"schedule": "linear", "warmup_steps": 2}, [0.5, 1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine", "warmup_steps": 2}, [0.5, 1, 0.853553, 0.5, 0.146447]),
        ({"schedule": "cosine", "decay": 0.4}, [1, 1, 1, 0.75, 0.25]),
        ({"warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 0.5]),
    ],
)
def test_schedules(store, tmp_path, settings, expected):
    run_here(sft(tmp_path, steps=5, lr=1e-3, **settings), store)
    assert [step["lr"] * 1e3 for step in history(store, "sft")] == pytest.approx(expected, abs=1e-5)


def test_pretraining_takes_a_schedule_too(data, fresh):
    settings = ("schedule=cosine", "decay=1", "steps=5", "lr=1e-3")
    recipe = small_recipe(data, *(f"stages.pretrain.{each}" for each in settings))
    run_here(recipe.until("pretrain"), store := fresh())
    assert [step["lr"] * 1e3 for step in history(store, "pretrain")] == pytest.approx(
        [0.5, 1, 0.853553, 0.5, 0.146447], abs=1e-5
    )


@pytest.mark.parametrize("cache_is", ["kept", "truncated", "unwritable"])
def test_a_restart_maps_the_encoded_examples_or_else_encodes_them_again(store, tmp_path, monkeypatch, cache_is):
    monkeypatch.setenv("BATON_CACHE", str(tmp_path / ("chats.jsonl" if cache_is == "unwritable" else "cache")))
    encodings, encode_rows = [], examples.encode_rows
    monkeypatch.setattr(examples, "encode_rows", lambda *given: encodings.append(1) or encode_rows(*given))
    recipe = sft(tmp_path, checkpoint_every=2, chats=[*CHATS, turns("zq " * 100, "Too long.")])
    run_until_step(ProcessGroup(), recipe, store, "sft", 3)
    for path in cache.folder_for("").glob("*/0.arrow") if cache_is == "truncated" else ():
        path.write_bytes(path.read_bytes()[:100])
    assert run_here(recipe, store).stages["sft"].resumed_from
    assert len(encodings) == (1 if cache_is == "kept" else 2)
    assert sum(step["examples"] for step in history(store, "sft")) == 40
    assert snapshot(store, "sft").manifest.details.account.dropped == {"the prompt is longer than 63 tokens": 1}


def test_plan_estimates_tokens_from_the_rows_real_lengths(store, tmp_path):
    recipe = sft(tmp_path, steps=20)
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe.document))
    [stage] = here_json("plan", tmp_path / "recipe.yaml", store=store)["stages"].values()
    run_here(recipe, store)
    assert stage["tokens"] == pytest.approx(sum(step["tokens"] for step in history(store, "sft")), rel=0.2)


def test_init_holds_out_some_rows(tmp_path):
    path = write_rows(tmp_path / "chats.jsonl", [{"messages": messages} for messages in CHATS])
    here("init", path, "--output", tmp_path / "recipe.yaml")
    assert "    held_out: 0." in (tmp_path / "recipe.yaml").read_text()
