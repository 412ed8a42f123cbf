"""The `average` stage."""

import json
import os
import shutil
import signal

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from jobs.plan.estimates import estimates
from jobs.plan.plan import make_plan
from jobs.run.launcher import WorkerDied
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import UsageError
from pipeline.store.ancestry import descends_from_published
from pipeline.store.inputs import find_input
from pipeline.training import state
from stages.average.task import Ingredient, mean_tensor
from tests.support.command import here, here_json
from tests.support.ranks import on_ranks
from tests.support.small import SMALL, checksums, recipe_of, run_here, run_stages, snapshot, tensors
from tests.support.stock import BARE, stock_model, stock_tokenizer

SFT = SMALL["stages"]["sft"] | {"kind": "sft", "steps": 1}


def average_of(data, *models, **keys):
    return recipe_of(data, average={"from": list(map(str, models))} | keys)


def run_in_small_files(pg, recipe, store):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(state, "FILE_BYTES", 50_000)
        return run_stages(pg, recipe, store)


def assert_mean(averaged, *parts):
    assert averaged.keys() == parts[0][1].keys()
    for name, tensor in averaged.items():
        torch.testing.assert_close(tensor, sum(share * weights[name].float() for share, weights in parts))


def test_checkpoints_and_artifacts_are_weighted_and_every_command_takes_the_result(data, store, tmp_path):
    models = ["small/sft@2", "small/sft@4", "small/sft"]
    evaluate = {"chat": "sft.jsonl", "limit": 4}
    stage = run_here(average_of(data, *models, weights=[1, 2, 5], evaluate=evaluate), store).stages["average"]
    assert (stage.state, stage.notices) == ("done", [])
    assert "chat.loss" in stage.metrics.keys() & stage.baseline.keys()
    parts = [(weight / 8, tensors(store, name)) for weight, name in zip([1, 2, 5], models, strict=True)]
    assert_mean(tensors(store, "average"), *parts)
    assert not descends_from_published(find_input("small/average", store))

    assert make_plan(average_of(data, *models, weights=[0.1, 0.2, 0.5]), store).stages[0].action == "skip"
    assert make_plan(average_of(data, *models), store).stages[0].action == "run"
    for command in (["ls"], ["status"], ["verify"], ["diff", "small/sft", "small/average"]):
        here(*command, store=store)
    here("report", "small", "-o", tmp_path / "report.html", store=store)
    here("copy", "small/average", "--to", tmp_path / "copied", store=store)
    here("show", "small/average", store=store)
    here("export", "small/average", tmp_path / "export", store=store)
    repeated = yaml.safe_load((tmp_path / "export/recipe.yaml").read_text())["stages"]["average"]
    assert (len(set(repeated["from"])), repeated["weights"]) == (3, [1, 2, 5]), repeated
    assert "from.3: small/sft:v1" in (tmp_path / "export/README.md").read_text()


def test_it_averages_earlier_stages_with_their_adapters_merged_and_later_ones_start_from_it(data, store):
    sft = SFT | {"from": "small/sft", "lora": {"rank": 2}}
    dpo = {"data": "rankings.jsonl", "steps": 1, "batch_size": 2}
    run_here(recipe_of(data, a=sft, b=sft | {"lr": 0.1}, average={"from": ["a", "b"]}, dpo=dpo), store)
    averaged = tensors(store, "average")
    assert_mean(averaged, (0.5, tensors(store, "a")), (0.5, tensors(store, "b")))
    assert torch.equal(averaged["model.norm.weight"], tensors(store, "sft")["model.norm.weight"])
    assert not any("adapter" in name for name in snapshot(store, "average").manifest.files)
    assert snapshot(store, "dpo").manifest.origin.inputs["from"].name == "small/average:v1"


def test_reward_models_average_their_heads_as_they_were_trained_and_never_mix_with_others(data, store):
    models = ["small/reward", "small/reward@2"]
    with pytest.raises(UsageError, match="Set `makes: reward`"):
        make_plan(average_of(data, *models), store)
    with pytest.raises(UsageError, match="`small/reward` is a reward model and `small/sft` is not"):
        make_plan(average_of(data, "small/sft", "small/reward"), store)
    run_here(average_of(data, *models, weights=[3, 1], makes="reward"), store)
    first, mean = (json.loads(snapshot(store, name).path("config.json").read_text()) for name in ("reward", "average"))
    scale = 0.75 * first["score_scale"] + 0.25
    assert mean["score_scale"] == pytest.approx(scale)
    assert mean["score_offset"] == pytest.approx(0.75 * first["score_offset"] * first["score_scale"] / scale)
    trained = 0.75 * tensors(store, "reward@6")["score.weight"] + 0.25 * tensors(store, "reward@2")["score.weight"]
    torch.testing.assert_close(tensors(store, "average")["score.weight"] * scale, trained)
    assert snapshot(store, "average").manifest.product == "reward"


def test_a_base_model_and_a_chat_model_give_a_chat_model(data, store):
    run_here(average_of(data, "small/pretrain", "small/sft"), store)
    assert find_input(str(snapshot(store, "average").folder), store).product() == "chat"


def test_pickled_weights_are_refused_as_such(data, store, tmp_path):
    folder = shutil.copytree(snapshot(store, "sft@2").folder, tmp_path / "pickled")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UsageError, match="has no weights in safetensors files"):
        run_here(average_of(data, folder, "small/sft"), store)


def test_a_base_average_never_displaces_later_pretraining(data, store):
    average = {"from": ["small/pretrain@4", "small/pretrain"]}
    assert make_plan(recipe_of(data, average=average), store).stages[0].action == "run"
    later = {"pretrain": {"from": "average", "corpus": "small/tokenize", "steps": 1}, "sft": SFT}
    with pytest.raises(UsageError, match="Set `makes: base`"):
        make_plan(recipe_of(data, average=average, **later), store)
    assert recipe_of(data, average=average | {"makes": "base"}, **later).stages["sft"].inputs["from"] == "pretrain"


def test_the_plan_knows_that_an_average_descends_from_any_published_model_in_it(data, store, tmp_path):
    published = shutil.copytree(snapshot(store, "pretrain").folder, tmp_path / "published")
    pretrain = {"from": "average", "corpus": "small/tokenize", "steps": 1}

    def planned_lr(*models):
        recipe = recipe_of(data, average={"from": list(map(str, models)), "makes": "base"}, pretrain=pretrain)
        return estimates(make_plan(recipe, store))["pretrain"].settings["lr"]

    own = planned_lr("small/pretrain", "small/pretrain@4")
    assert planned_lr("small/pretrain", published) == planned_lr(published, "small/pretrain") < own


def test_published_mixtures_keep_their_names_and_licences_on_any_number_of_ranks(data, fresh, tmp_path):
    settings = {"num_local_experts": 4, "num_experts_per_tok": 2, "tie_word_embeddings": True}
    folders = [tmp_path / "a", tmp_path / "b"]
    stock_model(folders[0], "mixtral", **settings)
    second = stock_model(
        folders[1], "mixtral", stock_tokenizer(BARE), initializer_range=0.5, rms_norm_eps=0.1, **settings
    )
    second.bfloat16().save_pretrained(folders[1])
    for folder in folders:
        (folder / "LICENSE").write_text(folder.name)
    alone, shared = fresh(), fresh()
    recipe = average_of(data, *folders, allow_different_configs=True)
    [notice] = run_in_small_files(ProcessGroup(), recipe, alone).stages["average"].notices
    assert "differ in `rms_norm_eps`, their chat templates" in notice
    on_ranks(2, run_in_small_files, recipe, shared)
    assert checksums(shared, "average") == checksums(alone, "average")

    export = tmp_path / "export"
    here("export", "small/average", export, store=alone)
    files = list(export.glob("*.safetensors"))
    assert len(files) > 2
    averaged = {name: tensor for file in files for name, tensor in load_file(file).items()}
    assert_mean(averaged, *((0.5, load_file(folder / "model.safetensors")) for folder in folders))
    assert not any(AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)[1].values())
    assert AutoTokenizer.from_pretrained(export).chat_template == stock_tokenizer().chat_template
    assert [(export / name).read_text() for name in ("LICENSE", "LICENSE.2")] == ["a", "b"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "has 3 layers of width 32"),
        ({"intermediate_size": 40}, r"gate_proj.weight`: \[48, 32\] against \[40, 32\]"),
        ({"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 4}, "attention heads: 4 against 8"),
        ({"tie_word_embeddings": True}, r"`lm_head.weight`: .* against none"),
        ({"model_type": "mistral"}, "llama against mistral"),
        (
            {"tokenizer": stock_tokenizer(text="quick brown dogs jump over lazy zebras", size=270)},
            "the id of the token",
        ),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}, "`rope_parameters`: .*1000000"),
        ({"hidden_act": "gelu"}, "`hidden_act`: silu against gelu"),
        ({"quantization_config": {"quant_method": "fp8"}}, "is quantised with fp8"),
    ],
)
def test_the_plan_refuses_models_that_differ(data, fresh, tmp_path, changes, message):
    tokenizer = stock_tokenizer(size=270)
    stock_model(tmp_path / "a", tokenizer=tokenizer)
    stock_model(tmp_path / "b", **{"tokenizer": tokenizer} | changes)
    with pytest.raises(UsageError, match=message):
        make_plan(average_of(data, tmp_path / "a", tmp_path / "b"), fresh())


def test_context_lengths_may_differ_unless_the_rope_reads_them(data, fresh, tmp_path):
    def warnings(**rope):
        rope = {"rope_parameters": {"rope_theta": 1e4} | rope}
        stock_model(tmp_path / "a", **rope)
        stock_model(tmp_path / "b", **rope, max_position_embeddings=256, attention_dropout=0.1, a_tools_note=True)
        return make_plan(average_of(data, tmp_path / "a", tmp_path / "b"), fresh()).warnings

    [warning] = warnings(rope_type="default")
    assert "differ in `max_position_embeddings`. The average follows" in warning
    assert not warning.startswith("Warning")  # The command adds that.
    with pytest.raises(UsageError, match="`max_position_embeddings`: 128 against 256"):
        warnings(rope_type="dynamic", factor=2.0)


def test_what_other_tools_and_versions_write_into_a_config_is_no_conflict(data, fresh, tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0}
    written = {
        "a": {"rope_scaling": rope, "cache_implementation": "hybrid", "gradient_checkpointing": True},
        "b": {
            "rope_scaling": {"type": "linear", "factor": 2, "partial_rotary_factor": 1.0},
            "cache_implementation": None,
            "gradient_checkpointing": False,
        },
    }
    for name, keys in written.items():
        stock_model(tmp_path / name)
        config = json.loads((tmp_path / name / "config.json").read_text())
        del config["rope_parameters"]
        (tmp_path / name / "config.json").write_text(json.dumps(config | keys))
    assert make_plan(average_of(data, tmp_path / "a", tmp_path / "b"), fresh()).warnings == []


def test_the_plan_refuses_stages_that_will_differ_in_size(data, fresh):
    stages = {name: SMALL["stages"][name] for name in ("tokenize", "pretrain", "sft")}
    stages["wide"] = stages["pretrain"] | {"kind": "pretrain", "model": {"layers": 2, "width": 64}}
    with pytest.raises(UsageError, match="`wide` has 2 layers of width 64"):
        make_plan(recipe_of(data, **stages, average={"from": ["sft", "wide"]}), fresh())


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"from": "a/b"}, "at least two"), ({"weights": [1]}, "`weights` has 1"), ({"weights": [1, -1]}, "weights")],
)
def test_wrong_settings_are_refused(data, keys, message):
    with pytest.raises(UsageError, match=message):
        average_of(data, "a/b", "a/c", **keys)


def test_integers_are_kept_if_they_agree(monkeypatch):
    monkeypatch.setattr(Ingredient, "read", lambda self, name, shape: torch.tensor([2**40 + 1, len(self.name)]))
    shape = torch.Size([2])
    assert mean_tensor([Ingredient(name, None, 0.5) for name in "ab"], "table", shape).tolist() == [2**40 + 1, 1]
    with pytest.raises(UsageError, match="differ in `table`"):
        mean_tensor([Ingredient(name, None, 0.5) for name in ("a", "bb")], "table", shape)


def run_and_die_after_one_file(pg, recipe, store):
    def write_and_die(*arguments, write=state.write):
        write(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    state.write = write_and_die
    run_in_small_files(pg, recipe, store)


def test_a_killed_average_commits_nothing_and_starts_again(data, store):
    recipe = average_of(data, "small/sft@2", "small/sft")
    with pytest.raises(WorkerDied):
        on_ranks(1, run_and_die_after_one_file, recipe, store)
    [left] = here_json("ls", "--unfinished", store=store)
    assert (left["running"], left["saved"]) == (False, None)
    run_here(recipe, store)
    assert_mean(tensors(store, "average"), (0.5, tensors(store, "sft@2")), (0.5, tensors(store, "sft")))
    assert any("average:v1: files that no" in item["what"] for item in here_json("gc", store=store))
