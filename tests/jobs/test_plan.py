import json
import os
import shutil

import pytest

from jobs.plan.plan import make_plan
from pipeline.core.errors import UsageError
from tests.support.small import run_here, small_recipe, snapshot


def actions(recipe, store):
    return {each.stage.name: each.action for each in make_plan(recipe, store).stages if each.action != "skip"}


def reason(recipe, store, name):
    return next(each.reason for each in make_plan(recipe, store).stages if each.stage.name == name)


@pytest.mark.parametrize(
    "override",
    [
        "resources={workers: 8, zero: 3, precision: bf16}",
        "stages.sft.checkpoint_every=10min",
        "stages.sft.require=loss < 9",
        "stages.ppo.clip=0.2",
        "stages.tokenize.tasks=7",
        "name=another",
    ],
)
def test_what_does_not_decide_the_result_reruns_nothing(data, trained, override):
    assert actions(small_recipe(data, override), trained) == {}


def test_moving_the_data_reruns_nothing(data, trained, tmp_path):
    assert actions(small_recipe(shutil.copytree(data, tmp_path / "moved")), trained) == {}


def test_changing_a_ppo_setting_reruns_ppo_alone_and_says_which(data, trained):
    recipe = small_recipe(data, "stages.ppo.kl_target=3")
    assert actions(recipe, trained) == {"ppo": "run"}
    assert reason(recipe, trained, "ppo") == "differs from v1 in kl_target: 0.01 -> 3.0"


def test_adding_an_evaluation_retrains_nothing(data, store):
    recipe = small_recipe(data, "evaluate.rankings=valid-rankings.jsonl")
    assert actions(recipe, store) == {"reward": "evaluate"}
    assert run_here(recipe, store).stages["reward"].state == "cached"
    assert actions(recipe, store) == {}


def test_a_data_file_changed_in_place_is_not_reused(data, trained, tmp_path):
    path = shutil.copytree(data, tmp_path / "copy") / "rankings.jsonl"
    stat = path.stat()
    path.write_text(path.read_text().replace("The", "Thy", 1))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert actions(small_recipe(path.parent), trained) == {"reward": "run", "ppo": "run"}
    assert reason(small_recipe(path.parent), trained, "reward").endswith("data: rankings.jsonl changed")


def test_a_tokenizer_changed_in_place_is_not_reused(data, store, tmp_path):
    folder = shutil.copytree(snapshot(store, "tokenize").folder, tmp_path / "tokenizer")
    recipe = small_recipe(data, f"stages.tokenize.tokenizer={folder}", "stages.tokenize.vocab_size=null").until(
        "tokenize"
    )
    run_here(recipe, store)
    assert actions(recipe, store) == {}
    changed = json.loads((folder / "tokenizer.json").read_text())
    changed["model"]["merges"].pop()
    (folder / "tokenizer.json").write_text(json.dumps(changed))
    assert reason(recipe, store, "tokenize").endswith("has changed")


def test_bad_data_in_any_stage_is_refused_beforehand_all_at_once(data, tokenized, tmp_path):
    (broken := tmp_path / "broken.jsonl").write_text('{"prompt": "fine"}\n{"prompt": \n')
    recipe = small_recipe(data, "stages.reward.data=corpus.jsonl", f"stages.ppo.data={broken}")
    with pytest.raises(UsageError, match=r"(?s)stages.reward.data.*stages.ppo.data.*broken.jsonl, line 2"):
        make_plan(recipe, tokenized)
