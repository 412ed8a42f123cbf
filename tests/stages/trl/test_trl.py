"""TRL's trainers as stages, in one process."""

import subprocess
import sys

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from jobs.plan.plan import make_plan
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import GateFailed, UsageError
from pipeline.data.sources import files_of
from stages.trl.arguments import split_batch
from stages.trl.data import read_dataset
from tests.support.command import here, here_json
from tests.support.resuming import run_until_step
from tests.support.small import distance, history, recipe_of, run_here, snapshot, tensors, write_rows
from tests.support.stock import turns

ARGS = {"max_steps": 4, "learning_rate": "1e-3", "per_device_train_batch_size": 4}


def trl(trainer="KTOTrainer", data="rankings.jsonl", args=None, **keys):
    return {
        "kind": "trl",
        "trainer": trainer,
        "from": "small/sft",
        "data": str(data),
        "args": ARGS | (args or {}),
    } | keys


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"args": {"learning_rat": 1}}, "not a key of KTOConfig.*learning_rate"),
        ({"args": {"beta": "high"}}, "args.beta.*number"),
        ({"args": {"output_dir": "x"}}, "Baton sets `output_dir` itself.*store"),
        ({"args": {"bf16": True}}, "resources.precision"),
        ({"args": {"lr_scheduler_type": "cosin"}}, "args.lr_scheduler_type.*'cosine'"),
        ({"args": {"model_init_kwargs": {"device_map": "auto"}}}, "Baton sets `model_init_kwargs.device_map`"),
        ({"trainer": "GRPOTrainer", "reward": "small/reward"}, "rollout of 4 does not split into groups of 8"),
        ({"args": {"per_device_eval_batch_size": 4}}, "would have no effect.*`evaluate`"),
        ({"args": {"model_init_kwargs": {"revision": "v2"}}}, "model_init_kwargs.revision` would have no effect"),
        ({"evaluate": {"every": 2}}, "evaluated only once it has ended"),
        ({"resources": {"compile": True}}, "args.torch_compile"),
        (
            {"trainer": "GRPOTrainer", "reward": "small/reward", "args": {"vllm_mode": "server"}},
            "without `args.use_vllm",
        ),
        ({"trainer": "KTOTraner"}, "KTOTrainer"),
        ({"trainer": "ORPOTrainer"}, r"trl\.experimental\.orpo\.ORPOTrainer"),
        ({"trainer": "os.system"}, "pattern"),
        ({"teacher": "small/sft"}, "takes no `teacher`"),
        ({"trainer": "DistillationTrainer"}, "needs a `teacher`"),
        ({"load_in_4bit": True}, "needs `lora`"),
        ({"data": "prompts.jsonl"}, "No row is left"),
        ({"batch_size": 5, "resources": {"engine": "deepspeed", "workers": 2}}, "does not split among 2"),
    ],
)
def test_a_plan_refuses_a_mistake_and_says_what_would_be_right(data, trained, keys, message):
    with pytest.raises(UsageError, match=message):
        make_plan(recipe_of(data, kto=trl(**keys)), trained)


def test_a_plan_warns_that_the_recipes_sequence_parallelism_passes_the_stage_by(data, trained):
    resources = "resources.sequence_parallel=2", "resources.workers=2", "resources.engine=deepspeed"
    plan = make_plan(recipe_of(data, *resources, kto=trl()), trained)
    assert any("`resources.sequence_parallel` has no effect on `stages.kto`" in warning for warning in plan.warnings)


def test_a_plan_refuses_vllm_where_it_is_not_installed(data, trained, monkeypatch):
    monkeypatch.setattr("stages.trl.arguments.find_spec", lambda _: None)
    grpo = trl("GRPOTrainer", "prompts.jsonl", {"use_vllm": True, "num_generations": 2}, reward="small/reward")
    with pytest.raises(UsageError, match=r"`args\.use_vllm` needs the package vllm"):
        make_plan(recipe_of(data, grpo=grpo), trained)


def test_the_global_batch_and_trls_version_are_in_the_fingerprint_and_hardware_changes_neither(data):
    def stage(workers, **keys):
        return recipe_of(data, "resources.engine=deepspeed", f"resources.workers={workers}", kto=trl(**keys)).stages[
            "kto"
        ]

    def settings(workers, **keys):
        spec = stage(workers, **keys)
        return spec.config.fingerprinted_settings() | spec.config.implied_settings(spec.resources)

    batches = [settings(workers)["global_batch"] for workers in ("null", 1, 2, "{max: 4}")]
    assert batches == [4, 4, 8, 16]
    assert settings(1, batch_size=24) == settings(4, batch_size=24)
    assert settings(1)["trl_version"].startswith("1.")
    pinned = stage("null", batch_size=24)
    splits = [tuple(split_batch(pinned.config, pinned.resources, workers).values()) for workers in (1, 2, 4)]
    assert splits == [(4, 6), (4, 3), (3, 2)]


def read(path, trainer, **source):
    config = recipe_of(path.parent, a=trl(trainer) | {"data": {"source": str(path), **source}}).stages["a"].config
    return read_dataset(config, files_of(config.data))


def test_a_file_in_trls_form_passes_as_it_is_and_any_other_is_converted(tmp_path):
    votes = [{"prompt": "Hi", "completion": " there", "label": False, "extra": 1}]
    rows, stats = read(write_rows(tmp_path / "votes.jsonl", votes), "KTOTrainer")
    assert rows == votes
    assert "no chat template" in stats.notices[0]
    [row], _ = read(tmp_path / "votes.jsonl", "KTOTrainer", columns={"prompt": "prompt"})
    assert (row["prompt"], row["label"]) == (turns("Hi"), False)

    (tmp_path / "votes.csv").write_text("prompt,completion,label\nHi,Yes,TRUE\nHi,No,false\nHi,42,0\n")
    assert [row["label"] for row in read(tmp_path / "votes.csv", "KTOTrainer")[0]] == [True, False, False]

    (tmp_path / "sheet.csv").write_text("question,reply,score\nHi,a,3\nHi,b,1\nHi,c,1\n")
    pairs, _ = read(tmp_path / "sheet.csv", "DPOTrainer")
    assert [(row["chosen"][0]["content"], row["rejected"][0]["content"]) for row in pairs] == [("a", "b"), ("a", "c")]
    assert len(read(tmp_path / "sheet.csv", "KTOTrainer")[0]) == 1

    path = write_rows(tmp_path / "chats.jsonl", [{"conversations": (chat := turns("Hi", "Yes?", "Bye", "Bye."))}])
    assert read(path, "SFTTrainer")[0] == [{"prompt": chat[:n], "completion": [chat[n]]} for n in (1, 3)]

    path = write_rows(tmp_path / "sums.jsonl", [{"question": "1 + 1?", "answer": 2}])
    assert read(path, "trl.experimental.sdft.SDFTTrainer")[0] == [
        {"question": "1 + 1?", "answer": 2, "prompt": turns("1 + 1?")}
    ]


def test_the_result_is_an_ordinary_artifact(data, store, tmp_path):
    later = {"kind": "sft", "from": "kto", "data": "sft.jsonl", "steps": 1}
    kto = trl(evaluate={"prompts": "prompts.jsonl", "limit": 4, "max_new_tokens": 4}, require="rewards/margins > -9")
    recipe = recipe_of(data, kto=kto, later=later)
    stage = run_here(recipe, store).stages["kto"]
    assert (stage.state, stage.step) == ("done", 4)
    assert {"loss", "lr", "rewards/margins", "prompts.kl"} <= stage.metrics.keys()
    assert [step["step"] for step in history(store, "kto")] == [1, 2, 3, 4]
    assert distance(tensors(store, "kto"), tensors(store, "sft")) > 1e-4
    assert not any(name.endswith((".bin", ".pt")) for name in snapshot(store, "kto").manifest.files)
    assert {each.state for each in run_here(recipe, store).stages.values()} == {"cached"}

    here("chat", "small/kto", "--max-tokens", 4, store=store, stdin="Hello\n")
    here("export", "small/kto", tmp_path / "model", store=store)
    assert "KTOTrainer" in (tmp_path / "model/README.md").read_text()
    here("report", "small", "-o", tmp_path / "report.html", "--samples", 1, store=store)
    assert here_json("show", "small/later", store=store)["inputs"]["from"]["kind"] == "trl"
    with pytest.raises(GateFailed):
        run_here(recipe_of(data, kto=kto | {"require": "loss < 0"}), store)

    script = "import sys, baton; baton.run(sys.argv[1], store=sys.argv[2]); assert 'torch' not in sys.modules"
    write_rows(tmp_path / "recipe.yaml", [recipe.document])
    subprocess.run([sys.executable, "-c", script, tmp_path / "recipe.yaml", store.root], check=True)


def test_a_stopped_stage_resumes_from_trls_checkpoint(data, store):
    run_here(recipe_of(data, "name=whole", dpo=trl("DPOTrainer", checkpoint_every=1, keep_checkpoints=2)), store)
    whole, work = tensors(store, "whole/dpo"), store.work(snapshot(store, "whole/dpo").fingerprint)
    assert work.checkpoint_steps() == [2, 3]
    for slot in work.slots():
        work.remove(slot)
    run_until_step(ProcessGroup(), recipe := recipe_of(data, dpo=trl("DPOTrainer")), store, "dpo", 2)
    with pytest.raises(UsageError, match=r"resumes only as it began.*precision fp32"):
        run_here(recipe_of(data, "resources.precision=bf16", dpo=trl("DPOTrainer")), store)
    assert run_here(recipe, store).stages["dpo"].resumed_from == 2
    assert [step["step"] for step in history(store, "dpo")] == [1, 2, 3, 4]
    assert distance(tensors(store, "dpo"), whole) < 1e-7


@pytest.mark.parametrize("load_in_4bit", [False, True])
def test_an_adapter_is_merged_into_the_unquantized_weights_and_kept(data, store, load_in_4bit):
    run_here(recipe_of(data, lora=trl("SFTTrainer", "sft.jsonl", lora={"rank": 2}, load_in_4bit=load_in_4bit)), store)
    base = AutoModelForCausalLM.from_pretrained(snapshot(store, "sft").folder)
    merged = PeftModel.from_pretrained(base, snapshot(store, "lora").folder / "adapter").merge_and_unload()
    assert distance(tensors(store, "lora"), {name: each.data for name, each in merged.named_parameters()}) == 0
    assert distance(tensors(store, "lora"), tensors(store, "sft")) > 0


def test_trls_reward_model_and_every_kind_of_function_reward_trls_rloo(data, store, tmp_path):
    (tmp_path / "rules.py").write_text(
        "def ours(prompt, completion, wanted):\n    return wanted + (prompt == 'Hi?')\n"
        "def theirs(completions, completion_ids, **kwargs):\n"
        "    return [len(c) + 4 * (c[0]['role'] == 'assistant') for c in completions]\n"
    )
    path = write_rows(tmp_path / "prompts.jsonl", [{"question": "Hi?", "wanted": 2, "answer": 7}] * 4)
    rewards = {"rules.py:ours": 1, "rules.py:theirs": 2, "builtin:number": 1, "judge": 0}
    args = {"max_steps": 1, "num_generations": 2, "max_completion_length": 4}
    stages = {
        "judge": trl("RewardTrainer", data / "rankings.jsonl"),
        "rloo": trl("RLOOTrainer", path, args, reward=rewards),
    }
    metrics = run_here(recipe_of(tmp_path, **stages), store).stages["rloo"].metrics
    assert [metrics[f"rewards/{name}/mean"] for name in ("ours", "theirs", "number")] == [3, 5, 0]
    assert metrics["reward"] == 13
    assert metrics["rewards/judge/mean"] != 0
    assert recipe_of(data, judge=stages["judge"], rl=trl("GRPOTrainer")).stages["rl"].inputs["reward"] == "judge"


def test_functions_of_one_file_share_its_globals_and_get_mixed_columns_as_they_are(store, tmp_path):
    (tmp_path / "rules.py").write_text(
        "seen = []\n"
        "def note(completion_ids, answer, **_):\n    seen.extend(answer)\n    return [0] * len(answer)\n"
        "def check(prompt, completion):\n    return set(seen) == {'1.10', 7}\n"
    )
    path = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Hi", "answer": each} for each in ("1.10", 7)])
    args = {"max_steps": 1, "num_generations": 2, "max_completion_length": 4}
    rloo = trl("RLOOTrainer", path, args, reward=["rules.py:note", "rules.py:check"])
    assert run_here(recipe_of(tmp_path, rloo=rloo), store).stages["rloo"].metrics["reward"] == 1


def test_a_reward_model_that_is_trained_on_plain_text_scores_plain_text(store, tmp_path):
    path = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "It is", "chosen": " good", "rejected": " bad"}] * 4)
    run_here(recipe_of(tmp_path, judge=trl("RewardTrainer", path, {"max_steps": 1})), store)
    tokenizer = AutoTokenizer.from_pretrained(snapshot(store, "judge").folder)
    assert tokenizer.apply_chat_template(turns("It is", " good"), tokenize=False) == "It is good" + tokenizer.eos_token


def test_an_experimental_trainer_is_named_by_its_path(data, store):
    orpo = trl("trl.experimental.orpo.ORPOTrainer", args={"max_steps": 1, "max_length": 64})
    assert "log_odds_ratio" in run_here(recipe_of(data, orpo=orpo), store).stages["orpo"].metrics


def test_distillation_brings_the_student_closer_to_its_teacher(data, store, tmp_path):
    prompts = (data / "prompts.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "held-out.jsonl").write_text("".join(each for each in prompts if "bear" in each))
    (tmp_path / "train.jsonl").write_text("".join(each for each in prompts if "bear" not in each))
    teacher = {"kind": "sft", "from": "small/sft", "data": str(data / "sft.jsonl"), "steps": 20, "lr": 0.01}
    args = {"max_steps": 60, "learning_rate": 0.003, "max_completion_length": 8}
    student = trl("DistillationTrainer", args=args, teacher="teacher")
    student["data"] = {"source": "train.jsonl", "columns": {"prompt": "prompt"}}
    run_here(recipe_of(tmp_path, teacher=teacher, student=student), store)

    def kl(model):
        options = ("--prompts", tmp_path / "held-out.jsonl", "--reference", "small/teacher", "--max-tokens", 8)
        metrics = here_json("eval", model, *options, store=store)
        return metrics["prompts.kl"] / metrics["prompts.length"]

    assert kl("small/student") < kl("small/sft") / 2
