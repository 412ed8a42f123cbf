"""The peers' side of each comparison, run in a process of its own: `python -m benchmarks.speed.peers NAME JSON`.

A trainer's rate is taken over the second half of its steps, so that it is not charged for compiling.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset, load_dataset
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from benchmarks.speed.commands import digest_of_ids
from pipeline.core.devices import has_bf16

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
OUTPUT = tempfile.TemporaryDirectory()
Results = dict[str, Any]


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    def steps_per_second(self) -> float:
        later = self.times[len(self.times) // 2 - 1 :]
        return (len(later) - 1) / (later[-1] - later[0])


def _arguments(batch_size: int, **more: Any) -> dict[str, Any]:
    """Trainer arguments with all overhead off: no checkpoints, no logging and no activation checkpointing."""
    quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
    hardware = {"use_cpu": DEVICE.type == "cpu", "bf16": has_bf16(DEVICE), "gradient_checkpointing": False}
    return {"output_dir": OUTPUT.name, "per_device_train_batch_size": batch_size, **quiet, **hardware, **more}


def _timed(trainer: Any) -> tuple[float, float]:
    """Train, and return the steps per second and the total seconds."""
    trainer.add_callback(watch := Stopwatch())
    began = time.perf_counter()
    trainer.train()
    return watch.steps_per_second(), time.perf_counter() - began


def _sequences(shards: list[str], length: int, dtype: str) -> torch.Tensor:
    """Cut the shards into sequences as Baton does: `length + 1` tokens that overlap by one."""
    arrays = [np.fromfile(path, dtype).astype(np.int64) for path in shards]
    return torch.cat([torch.from_numpy(ids).unfold(0, length + 1, length) for ids in arrays if len(ids) > length])


def pretrain(
    config: dict[str, Any], shards: list[str], held_out: list[str], dtype: str, batch_size: int, **settings: Any
) -> Results:
    length = config["max_position_embeddings"]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config, use_cache=False))
    rows = [{"input_ids": row[:-1], "labels": row[:-1]} for row in _sequences(shards, length, dtype)]
    trainer = Trainer(model, TrainingArguments(**_arguments(batch_size, **settings)), train_dataset=rows)
    rate, seconds = _timed(trainer)
    results = {"tokens_per_second": rate * batch_size * length, "seconds": seconds}
    if DEVICE.type == "cuda":
        results["gpu_bytes"] = torch.cuda.max_memory_allocated()
    if held_out:
        with torch.no_grad():
            batches = _sequences(held_out, length, dtype).to(DEVICE).split(batch_size)
            losses = [model(input_ids=batch, labels=batch).loss * len(batch) for batch in batches]
        results["held_out_loss"] = float(sum(losses)) / sum(map(len, batches))
    return results


def _turn(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text}]


def _rows(path: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def sft(model: str, data: str, batch_size: int, **settings: Any) -> Results:
    from trl import SFTConfig, SFTTrainer

    rows = [
        {"prompt": _turn("user", row["prompt"]), "completion": _turn("assistant", row["completion"])}
        for row in _rows(data)
    ]
    config = SFTConfig(**_arguments(batch_size, **settings))
    rate, _ = _timed(
        SFTTrainer(AutoModelForCausalLM.from_pretrained(model), config, train_dataset=Dataset.from_list(rows))
    )
    return {"examples_per_second": rate * batch_size}


def _pairs(path: str) -> Dataset:
    rows = [
        {
            "prompt": _turn("user", row["prompt"]),
            "chosen": _turn("assistant", row["chosen"]),
            "rejected": _turn("assistant", row["rejected"]),
            "length": max(len(row["chosen"]), len(row["rejected"])),  # TRL cannot group by length without it.
        }
        for row in _rows(path)
    ]
    return Dataset.from_list(rows)


def reward(model: str, data: str, batch_size: int, **settings: Any) -> Results:
    from trl import RewardConfig, RewardTrainer

    scorer = AutoModelForSequenceClassification.from_pretrained(model, num_labels=1)
    config = RewardConfig(**_arguments(batch_size, remove_unused_columns=False, **settings))
    rate, _ = _timed(RewardTrainer(scorer, config, train_dataset=_pairs(data)))
    return {"examples_per_second": rate * batch_size}


def dpo(model: str, data: str, batch_size: int, **settings: Any) -> Results:
    from trl import DPOConfig, DPOTrainer

    config = DPOConfig(**_arguments(batch_size, remove_unused_columns=False, **settings))
    rate, _ = _timed(DPOTrainer(model, args=config, train_dataset=_pairs(data)))
    return {"examples_per_second": rate * batch_size}


def grpo(model: str, scorer: str, data: str, batch_size: int, num_generations: int, **settings: Any) -> Results:
    from trl import GRPOConfig, GRPOTrainer

    episodes = batch_size * num_generations
    prompts = Dataset.from_list([{"prompt": _turn("user", row["prompt"])} for row in _rows(data)])
    config = GRPOConfig(**_arguments(episodes, num_generations=num_generations, **settings))
    rate, _ = _timed(GRPOTrainer(model, scorer, config, train_dataset=prompts))
    return {"episodes_per_second": rate * episodes}


def ppo(
    model: str, scorer: str, data: str, batch_size: int, steps: int, bf16_weights: bool, **settings: Any
) -> Results:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    prompts = [_turn("user", row["prompt"]) for row in _rows(data)]
    ids = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, return_dict=True)["input_ids"]
    dataset, dtype = Dataset.from_dict({"input_ids": ids}), torch.bfloat16 if bf16_weights else torch.float32
    policy, reference = (AutoModelForCausalLM.from_pretrained(model, dtype=dtype) for _ in range(2))
    reward_model, critic = (AutoModelForSequenceClassification.from_pretrained(scorer, dtype=dtype) for _ in range(2))
    config = PPOConfig(
        **_arguments(batch_size, **settings),
        total_episodes=steps * batch_size,
        stop_token_id=policy.generation_config.eos_token_id[0],
        num_sample_generations=0,
    )
    rate, _ = _timed(
        PPOTrainer(config, tokenizer, policy, reference, reward_model, dataset, critic, eval_dataset=dataset)
    )
    return {"episodes_per_second": rate * batch_size}


def tokenize(tokenizer: str, documents: str, copies: int, processes: int | None) -> Results:
    """The text is already in Arrow files when the clock starts."""
    encoder = AutoTokenizer.from_pretrained(tokenizer)
    dataset = load_dataset("json", data_files=[documents] * copies, split="train", cache_dir=OUTPUT.name)

    def encode(batch: dict[str, list[str]]) -> dict[str, Any]:
        return encoder(batch["text"], add_special_tokens=False, return_attention_mask=False, verbose=False)

    began = time.perf_counter()
    encoded = dataset.map(encode, batched=True, batch_size=64, num_proc=processes, remove_columns=["text"])
    seconds = time.perf_counter() - began
    size = sum(len(text.encode()) for text in dataset["text"])
    rows = (np.append(ids, encoder.eos_token_id) for ids in encoded.with_format("numpy")["input_ids"])
    return {"megabytes_per_second": size / 1e6 / seconds, "ids": digest_of_ids(rows)}


def sample(model: str, data: str, batch_size: int, max_new_tokens: int, batches: int, decoder: str) -> Results:
    """Measure either side, since no Baton command only samples a batch. Padding after a completion is not counted."""
    from pipeline.generation.engine import Request, generate
    from pipeline.generation.sampling import SamplingParams
    from pipeline.models.frozen import FrozenModel
    from pipeline.models.spec import ModelSpec

    dtype = torch.bfloat16 if has_bf16(DEVICE) else torch.float32
    spec = ModelSpec(Path(model), "chat")
    prompts = [spec.chat.prompt(_turn("user", row["prompt"])) for row in _rows(data)]
    if decoder == "baton":
        model = FrozenModel(spec, dtype, DEVICE).model
    else:
        model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(DEVICE)

    def ours(batch: list[list[int]], number: int) -> int:
        requests = [
            Request(tuple(ids), (number, row), SamplingParams(), max_new_tokens) for row, ids in enumerate(batch)
        ]
        completions = generate(model, requests, spec.stop_ids)
        return sum(len(completion.ids) for completion in completions)

    def theirs(batch: list[list[int]], number: int) -> int:
        tokenizer = spec.chat.tokenizer
        inputs = tokenizer.pad({"input_ids": batch}, padding_side="left", return_tensors="pt").to(DEVICE)
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": max_new_tokens, "cache_implementation": decoder}
        completions = model.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :]
        return int((completions != tokenizer.pad_token_id).sum())

    complete = ours if decoder == "baton" else theirs
    complete(prompts[-batch_size:], -1)
    began = time.perf_counter()
    tokens = sum(complete(prompts[n * batch_size : (n + 1) * batch_size], n) for n in range(batches))
    return {"tokens_per_second": tokens / (time.perf_counter() - began)}


def ceiling() -> Results:
    """The best rate of one large matrix product, in the precision that `auto` chooses."""
    size, dtype = 8192 if DEVICE.type == "cuda" else 2048, torch.bfloat16 if has_bf16(DEVICE) else torch.float32
    left, right = torch.randn(2, size, size, dtype=dtype, device=DEVICE)
    best = float("inf")
    for _ in range(40):
        began = time.perf_counter()
        float((left @ right)[0, 0])
        best = min(best, time.perf_counter() - began)
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{torch.get_num_threads()} CPU cores"
    return {"flops": 2 * size**3 / best, "gpu": DEVICE.type == "cuda", "hardware": f"{name}, {dtype}"}


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
