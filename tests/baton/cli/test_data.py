import json

import pytest

from baton.cli.starter import Machine, SourceSummary, starting_recipe
from pipeline.config.parser import load_recipe
from pipeline.store import Store
from stages import KINDS
from tests.support.command import baton, baton_json
from tests.support.small import run_here, write_rows


def test_data_shows_the_account_lengths_and_a_winner_and_loser(tmp_path):
    (path := tmp_path / "ranks.csv").write_text("prompt,response,rank\nQ,[bold]worse,2\nQ,better,1\nR,alone,1\n")
    shown = baton("data", path).stdout
    for part in (
        "As ranked: read 3 rows as 2 groups, kept 1",
        "median 12",
        "winner -1  better",
        "loser -2  [bold]worse",
    ):
        assert part in shown
    done = baton("data", path, "--as", "ranked", "--dump")
    assert json.loads(done.stdout) == {
        "prompt": [{"role": "user", "content": "Q"}],
        "responses": ["[bold]worse", "better"],
        "scores": [-2, -1],
    }
    assert "winner" in done.stderr


def test_data_exits_2_on_too_many_bad_rows_unless_they_are_allowed(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"text": "fine"}, {"txet": "not"}])
    assert "rows.jsonl, line 2" in baton("data", path, "--as", "text", status=2).stderr
    assert baton_json("data", path, "--as", "text", "--max-bad-rows", "0.5")["dropped"] == {"malformed": 1}


def test_given_a_model_data_marks_what_would_be_trained_on(trained, tmp_path):
    path = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "Hi", "completion": "Hello."}, {"prompt": "zq " * 99, "completion": "No."}]
    )
    shown = baton("data", path, "--model", "small/sft", store=trained).stdout
    assert "<|user|>Hi<|end|><|assistant|>⟦Hello.<|end|>⟧" in shown
    assert "dropped 1 (the prompt is longer than 63 tokens)" in shown


@pytest.mark.parametrize(
    ("files", "stages"),
    [
        (["corpus.jsonl"], ["tokenize", "pretrain"]),
        (["sft.jsonl"], ["sft"]),
        (["rankings.jsonl"], ["reward", "ppo"]),
        (
            ["prompts.jsonl", "rankings.jsonl", "sft.jsonl", "corpus.jsonl"],
            ["tokenize", "pretrain", "sft", "reward", "ppo"],
        ),
    ],
)
def test_init_writes_only_the_stages_that_the_files_can_feed(data, tmp_path, files, stages):
    baton("init", *(data / file for file in files), cwd=tmp_path)
    assert list(load_recipe(tmp_path / "recipe.yaml", KINDS).stages) == stages
    assert "already exists" in baton("init", data / files[0], cwd=tmp_path, status=2).stderr


def test_what_init_writes_runs_whatever_the_files_are_called(data, tmp_path):
    (odd := tmp_path / "my: #1 [best] 'chats'.jsonl").write_text((data / "sft.jsonl").read_text())
    baton("init", data / "corpus.jsonl", odd, data / "rankings.jsonl", "-o", tmp_path / "sub" / "r.yaml")
    short = ["resources.engine=torch", "stages.pretrain.steps=2", "stages.ppo.steps=1", "stages.sft.epochs=0.2"]
    assert (
        run_here(load_recipe(tmp_path / "sub" / "r.yaml", KINDS, short), Store(tmp_path / "store")).state == "succeeded"
    )


def test_more_text_and_more_hardware_get_a_larger_model(data, tmp_path):
    def parameters(tokens, machine):
        found = [SourceSummary(str(data / "corpus.jsonl"), "text", 100, tokens, 100)]
        (path := tmp_path / "recipe.yaml").write_text(starting_recipe("x", found, tmp_path, machine, None))
        return load_recipe(path, KINDS).stages["pretrain"].shape.dimensions.parameters

    assert parameters(1e5, Machine(2, 0)) < parameters(1e10, Machine(2, 0)) < parameters(1e10, Machine(64, 8))
