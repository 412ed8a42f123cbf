"""Each stage against the textbook: a stock model, padded batches, torch's optimizers, one process."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from pipeline.config.schedule import Schedule
from pipeline.core.rng import permutation, seed_of
from pipeline.data.sampler import ShuffledSampler
from pipeline.data.shard_files import TRAIN
from pipeline.data.shards import Shards
from pipeline.generation.sampling import draw
from pipeline.models.spec import ModelSpec
from pipeline.models.weights import InitialWeights
from tests.support.grids import exhaustive
from tests.support.ranks import on_ranks
from tests.support.small import (
    SMALL,
    TRAINING,
    distance,
    history,
    on_deepspeed,
    run_here,
    run_stages,
    small_recipe,
    snapshot,
    tensors,
)
from tests.support.stock import turns


class Plain:
    def __init__(self, model, lr, schedule, decay=0.0, embedding_factor=1, beta2=0.95):
        self.model, self.lr, self.schedule = model, lr, schedule
        hidden = [p for name, p in model.named_parameters() if p.ndim == 2 and ".layers." in name]
        rest = [p for name, p in model.named_parameters() if not (p.ndim == 2 and ".layers." in name)]
        embeddings = rest.pop(0)
        groups = [
            {"params": hidden, "weight_decay": decay},
            {"params": rest},
            {"params": [embeddings], "factor": embedding_factor},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, beta2), weight_decay=0)

    def learn(self, loss, step):
        for group in self.optimizer.param_groups:
            group["lr"] = self.lr * group.get("factor", 1) * self.schedule.at(step)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def check(self, store, name, losses):
        assert [step["loss"] for step in history(store, name)] == pytest.approx(losses, abs=2e-5)
        weights = {key: value.detach() for key, value in self.model.named_parameters()}
        assert distance(tensors(store, f"{name}@6"), weights) < 2e-6


def batches(path, size):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    return [
        [rows[index] for _, index in ShuffledSampler([len(rows)], 0).batch(step, size, 10**6)] for step in range(1, 7)
    ]


def chat_ids(tokenizer, *contents):
    return tokenizer.apply_chat_template(turns(*contents), add_generation_prompt=len(contents) == 1)["input_ids"]


def test_pretraining_follows_the_textbook(data, fresh):
    store = fresh()
    run_here(small_recipe(data, "stages.pretrain.optimizer=adamw").until("pretrain"), store)
    corpus = snapshot(store, "tokenize")
    config = small_recipe(data).stages["pretrain"].config.model.hf_config(corpus.manifest.details.vocab_size)
    spec = ModelSpec(corpus.folder, "base", new=config, initial_stds=(0.008, 0.05))
    model = AutoModelForCausalLM.from_config(spec.config)
    first = InitialWeights(spec, spec.build(torch.float32).hf_model).value
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data if parameter.ndim == 1 else first(name, parameter.shape)

    plain, shards, losses = Plain(model, 6e-3, Schedule(6, 2, 0.4), 0.2, 2, 0.99), Shards(corpus, TRAIN, 64), []
    for step in range(1, 7):
        ids = torch.tensor(
            np.stack([shards.read(*s) for s in ShuffledSampler(shards.sizes, 0).batch(step, 5, 30)]).astype(int)
        )
        losses.append(plain.learn(F.cross_entropy(model(ids[:, :-1]).logits.mT, ids[:, 1:]), step))
    plain.check(store, "pretrain", losses)


def test_sft_follows_the_textbook(data, trained):
    folder = snapshot(trained, "pretrain").folder
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    plain, losses = Plain(model, 5e-4, Schedule(6, decay=0.9)), []
    for step, rows in enumerate(batches(data / "sft.jsonl", 5), 1):
        ids = [chat_ids(tokenizer, row["prompt"], row["completion"]) for row in rows]
        batch = tokenizer.pad({"input_ids": ids}, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        for index, row in enumerate(rows):
            labels[index, : len(chat_ids(tokenizer, row["prompt"]))] = -100
        losses.append(plain.learn(model(**batch, labels=labels).loss, step))
    plain.check(trained, "sft", losses)


@pytest.mark.parametrize("use_scores", [True, False])
def test_reward_modelling_follows_the_textbook(data, store, use_scores):
    run_here(small_recipe(data, f"stages.reward.use_scores={use_scores}").until("reward"), store)
    folder = snapshot(store, "sft").folder
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    spec = ModelSpec(folder, "reward", new_head=True)
    model.score.weight.data = InitialWeights(spec, spec.build(torch.float32).hf_model).value(
        "score.weight", torch.Size([1, 32])
    )
    plain, losses = Plain(model, 3e-4, Schedule(6, decay=0.9), embedding_factor=25), []
    standardised = torch.tensor([1.0, 0.0, -1.0]) / (2 / 3) ** 0.5
    for step, rows in enumerate(batches(data / "rankings.jsonl", 3), 1):
        total = 0
        for row in rows:
            r = [
                model(torch.tensor([chat_ids(tokenizer, row["prompt"], each)])).logits[0, 0]
                for each in row["responses"]
            ]
            if use_scores:
                total += F.mse_loss(torch.stack(r), standardised) / 2
            else:
                total -= (F.logsigmoid(r[0] - r[1]) + F.logsigmoid(r[0] - r[2]) + F.logsigmoid(r[1] - r[2])) / 3
        losses.append(plain.learn(total / len(rows), step))
    plain.check(store, "reward", losses)


def test_ppo_follows_the_textbook(data, store):
    textbook = ("hold_length=false", "unfinished=penalty", "gae_lambda=0.95", "embedding_lr_factor=1")
    run_here(small_recipe(data, *(f"stages.ppo.{each}" for each in textbook)), store)
    sft, reward = snapshot(store, "sft").folder, snapshot(store, "reward").folder
    tokenizer = AutoTokenizer.from_pretrained(sft)
    policy, reference = (AutoModelForCausalLM.from_pretrained(sft) for _ in range(2))
    critic, judge = (AutoModelForSequenceClassification.from_pretrained(reward) for _ in range(2))
    schedule, offset, stops = Schedule(6, 0, 0.2), judge.config.score_offset, policy.generation_config.eos_token_id
    actor, appraiser = Plain(policy, 1e-4, schedule), Plain(critic, 1e-4, schedule)

    def logprobs(model, e):
        logits = model(torch.tensor([e["ids"]])).logits[0, e["given"] - 1 : -1]
        return -F.cross_entropy(logits, torch.tensor(e["ids"][e["given"] :]), reduction="none")

    def values(e):
        return (
            critic.score(critic.model(torch.tensor([e["ids"]])).last_hidden_state)[0, e["given"] - 1 : -1, 0] - offset
        )

    @torch.no_grad()
    def episode(prompt, key, coef):
        ids = chat_ids(tokenizer, prompt)
        e = {"ids": ids, "given": len(ids)}
        for counter in seed_of(key) // 2 + torch.arange(6):
            ids.append(int(draw(policy(torch.tensor([ids])).logits[:, -1], counter[None], torch.tensor(False))[0]))
            if ids[-1] in stops:
                break
        text = tokenizer.decode(ids[e["given"] :], skip_special_tokens=True)
        score = judge(torch.tensor([chat_ids(tokenizer, prompt, text)])).logits[0, 0] - offset
        score -= 0 if ids[-1] in stops else 1
        e |= {"old": logprobs(policy, e), "values": values(e)}
        e["kl"] = e["old"] - logprobs(reference, e)
        rewards = -coef * e["kl"]
        rewards[-1] += score
        deltas = rewards + F.pad(e["values"][1:], (0, 1)) - e["values"]
        e["advantages"] = torch.stack([sum(0.95**k * d for k, d in enumerate(deltas[t:])) for t in range(len(deltas))])
        return e

    def joined(episodes, key):
        return torch.cat([e[key] for e in episodes])

    coef, losses = 0.2, []
    for step, rows in enumerate(batches(data / "prompts.jsonl", 6), 1):
        prompts = sorted((row["prompt"] for row in rows), key=lambda prompt: -len(chat_ids(tokenizer, prompt)))
        episodes = [episode(prompt, (0, "rollout", step, row), coef) for row, prompt in enumerate(prompts)]
        episodes.sort(key=lambda e: -len(e["ids"]))
        everything, updates = joined(episodes, "advantages"), []
        for epoch in range(2):
            for part in np.array_split(permutation((0, "mini-batches", step, epoch), 6), 2):
                mini = [episodes[index] for index in part]
                advantages = (joined(mini, "advantages") - everything.mean()) / everything.std(correction=0)
                ratio = (torch.cat([logprobs(policy, e) for e in mini]) - joined(mini, "old")).exp()
                updates.append(
                    actor.learn(torch.max(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)).mean(), step)
                )
                old, new = joined(mini, "values"), torch.cat([values(e) for e in mini])
                returns = old + joined(mini, "advantages")
                errors = torch.max((new - returns) ** 2, (new.clamp(old - 0.2, old + 0.2) - returns) ** 2)
                appraiser.learn(errors.mean() / 2, step)
        losses.append(np.mean(updates))
        coef *= 1 + 0.1 * np.clip(
            float(joined(episodes, "kl").sum()) / 6 / SMALL["stages"]["ppo"]["kl_target"] - 1, -0.2, 1
        )
    actor.check(store, "ppo", losses)
    assert distance(tensors(store, "ppo@6", "critic/model.safetensors"), dict(critic.state_dict())) < 2e-6


LEAST_MEMORY = "resources.micro_batch=1", "resources.offload_optimizer=true", "resources.activation_checkpointing=true"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("zero", "more"), [(3, LEAST_MEMORY), *exhaustive((1, ()), (2, ()), (2, LEAST_MEMORY), (3, ()))]
)
def test_every_stage_under_zero_on_two_workers_follows_plain_torch(data, trained, fresh, zero, more):
    store = fresh()
    on_ranks(2, run_stages, small_recipe(data, *on_deepspeed(zero), *more), store)
    for name in TRAINING:
        for ours, theirs in zip(history(store, name), history(trained, name), strict=True):
            assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)
        assert distance(tensors(store, name), tensors(trained, name)) < 1e-5

    ids = torch.tensor([[5, 60, 70, 300]])
    ours, theirs = (AutoModelForCausalLM.from_pretrained(snapshot(each, "ppo").folder) for each in (store, trained))
    torch.testing.assert_close(ours(ids).logits, theirs(ids).logits, atol=1e-3, rtol=0)
