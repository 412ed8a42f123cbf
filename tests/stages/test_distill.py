"""On-policy distillation: its loss, what it reports, and the teachers that it refuses."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from jobs.plan.plan import make_plan
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import UsageError
from pipeline.rl.losses import distillation_loss
from stages.distill.task import Distill
from tests.support.command import here_json
from tests.support.resuming import assert_same_bits, run_until_step
from tests.support.small import copy_of, history, recipe_of, run_here, snapshot
from tests.support.spying import record_argument
from tests.support.stock import stock_model


def distill(folder, *overrides, **keys):
    stage = {"from": "small/sft", "teacher": "small/pretrain", "data": "prompts.jsonl"}
    return recipe_of(folder, *overrides, distill=stage | {"steps": 1, "batch_size": 6, "max_new_tokens": 6} | keys)


def test_the_loss_and_its_gradient_are_on_average_those_of_the_reverse_kl():
    logits = torch.tensor([0.5, -1.0, 2.0], requires_grad=True)
    student, teacher = logits.log_softmax(0), torch.tensor([0.7, 0.2, 0.1]).log()
    expected = (student.exp().detach() * distillation_loss(student, teacher)).sum()
    kl = (student.exp() * (student - teacher)).sum()
    torch.testing.assert_close(expected, kl)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits, retain_graph=True) for loss in (expected, kl)))


def test_teacher_kl_is_plain_transformers_on_the_sampled_tokens(data, store, monkeypatch):
    layouts = record_argument(monkeypatch, Distill, "term", 1)
    run_here(distill(data, temperature=0.7), store)

    def logprobs(name):
        model = AutoModelForCausalLM.from_pretrained(snapshot(store, name).folder)
        for sequence in layouts[0].sequences:
            scores = (model(torch.tensor(sequence.ids)[None]).logits[0] / 0.7).log_softmax(-1)
            yield from scores[sequence.loss_positions, sequence.ids[sequence.loss_positions + 1]].tolist()

    kl = (torch.tensor(list(logprobs("sft"))) - torch.tensor(list(logprobs("pretrain")))).mean().item()
    assert abs(kl) > 1e-3
    assert history(store, "distill")[0]["teacher_kl"] == pytest.approx(kl, abs=1e-5)


def test_it_nears_its_teacher_on_held_out_prompts_and_resumes_to_the_same_bits(data, store, tmp_path):
    gate = "held_out_teacher_kl < 0.5 * initial_held_out_teacher_kl"
    teacher = {"kind": "sft", "from": "small/sft", "data": "sft.jsonl", "steps": 30, "batch_size": 8, "lr": 0.003}
    run_here(recipe_of(data, teacher=teacher), store)
    keys = {"teacher": "small/teacher", "steps": 30, "batch_size": 16, "lr": 0.005, "held_out": 0.3}
    recipe = distill(data, "stages.distill.evaluate.every=10", require=gate, **keys)
    unbroken = copy_of(store, tmp_path / "unbroken")
    assert run_here(recipe, unbroken).stages["distill"].state == "done"
    run_until_step(ProcessGroup(), recipe, store, "distill", 11)
    run_here(recipe, store)
    assert_same_bits(store, unbroken, ["distill"])
    assert snapshot(store, "distill").manifest.metrics["initial_held_out_teacher_kl"] > 0
    assert len(here_json("rollouts", "small/distill", "--step", 30, store=store)) == 16


def test_plan_refuses_a_teacher_with_another_vocabulary_or_that_is_the_student(data, store, tmp_path):
    stock_model(tmp_path / "other")
    with pytest.raises(UsageError, match=r"stages.distill.teacher: The teacher .* has another vocabulary"):
        make_plan(distill(data, teacher=str(tmp_path / "other")), store)
    with pytest.raises(UsageError, match="both the teacher and the student"):
        make_plan(distill(data, teacher="small/sft"), store)


def test_plan_warns_of_a_teacher_with_another_chat_template(data, store, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(snapshot(store, "sft").folder)
    stock_model(tmp_path / "same", tokenizer=tokenizer)
    tokenizer.chat_template = "{{ 'Listen. ' }}" + tokenizer.chat_template
    stock_model(tmp_path / "other", tokenizer=tokenizer)
    for name in ("same", "other"):
        warnings = make_plan(distill(data, teacher=str(tmp_path / name)), store).warnings
        assert any("writes a conversation otherwise" in warning for warning in warnings) == (name == "other")


def test_the_estimates_count_the_teacher_at_its_own_size(data, store, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(snapshot(store, "sft").folder)
    stock_model(tmp_path / "large", tokenizer=tokenizer, hidden_size=256, num_hidden_layers=4)

    def estimate(teacher):
        (tmp_path / "recipe.yaml").write_text(
            json.dumps(distill(data, teacher=teacher, data=str(data / "prompts.jsonl")).document)
        )
        return here_json("plan", tmp_path / "recipe.yaml", store=store)["stages"]["distill"]

    small, large = estimate("small/pretrain"), estimate(str(tmp_path / "large"))
    assert large["flops"] > 2 * small["flops"]
    assert large["memory_bytes"]["1"] > small["memory_bytes"]["1"] + 10**6


def test_an_adapter_in_bf16_is_evaluated_against_the_teacher_and_keeps_its_best_step(data, store):
    evaluate = {"prompts": "prompts.jsonl", "limit": 4, "max_new_tokens": 4}
    keys = {"steps": 2, "lora": {"rank": 2}, "held_out": 0.3, "best": "held_out_teacher_kl", "evaluate": evaluate}
    recipe = distill(data, "resources.precision=bf16", **keys)
    assert recipe.stages["distill"].evaluations[0].inputs["reference"] == "small/pretrain"
    metrics = run_here(recipe, store).stages["distill"].metrics
    assert metrics["held_out_teacher_kl"] == min(step["held_out_teacher_kl"] for step in history(store, "distill"))
    assert "prompts.kl" in metrics
