"""The peers' side: transformers' `Trainer` for pretraining, and TRL's trainers for the rest."""

import gc
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer

from benchmarks.speed.workloads import ON_GPU, VOCAB_SIZE, Workload
from pipeline.models.architecture import Architecture

PEERS = {"pretrain": "Trainer", "sft": "SFTTrainer", "reward": "RewardTrainer", "dpo": "DPOTrainer"}


class _Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def best_rate(workload: Workload, folder: Path) -> float:
    """The peer's tokens per second, at the best of its settings."""
    os.environ.pop("LOCAL_RANK", None)  # Baton's side has set it, and accelerate would look for other ranks.
    rates = []
    for micro_batch, checkpointing in (
        (workload.peer_micro_batch, False),
        (workload.peer_checkpointed_micro_batch, True),
    ):
        if not micro_batch:
            continue
        gc.collect()
        settings = f"micro-batches of {micro_batch}" + (", checkpointed" if checkpointing else "")
        try:
            rates.append(_rate(workload, folder, micro_batch, checkpointing))
            print(f"{workload.title}: the peer does {rates[-1]:,.0f} with {settings}", flush=True)
        except torch.OutOfMemoryError:
            print(f"{workload.title}: the peer runs out of memory with {settings}", flush=True)
    return max(rates, default=0.0)


def _rate(workload: Workload, folder: Path, micro_batch: int, checkpointing: bool) -> float:
    """Train on one global batch twice, and return the second step's tokens per second."""
    arguments = {
        "output_dir": str(folder / "peer"),
        "max_steps": 2,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": workload.batch_size // micro_batch,
        "bf16": ON_GPU,
        "use_cpu": not ON_GPU,
        "gradient_checkpointing": checkpointing,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if workload.kind == "pretrain":
        trainer, tokens = _pretrainer(workload, arguments)
    else:
        trainer, tokens = _fine_tuner(workload, folder, arguments)
    stopwatch = _Stopwatch()
    trainer.add_callback(stopwatch)
    trainer.train()
    return tokens / (stopwatch.times[1] - stopwatch.times[0])


def _pretrainer(workload: Workload, arguments: dict[str, Any]) -> tuple[Trainer, int]:
    """The blocks and the loss are compiled separately, which takes a fraction of the time of the whole model."""
    config = AutoConfig.for_model(**Architecture(**workload.model).hf_config(VOCAB_SIZE), use_cache=False)
    with torch.device("cuda" if ON_GPU else "cpu"):
        model = AutoModelForCausalLM.from_config(config)
    if ON_GPU:
        for block in model.model.layers:
            block.compile(dynamic=False)
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    ids = torch.randint(VOCAB_SIZE, (workload.batch_size, workload.model["context"]))
    rows = [{"input_ids": row, "labels": row} for row in ids]
    return Trainer(model, TrainingArguments(**arguments), train_dataset=rows), ids.numel()


def _fine_tuner(workload: Workload, folder: Path, arguments: dict[str, Any]) -> tuple[Trainer, int]:
    """The peer gets the best that grouping by length could give it: each micro-batch is copies of one row.

    Those rows are evenly spaced in the order of their lengths. Weights are in bf16, with no fp32 master copy.
    """
    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    dataset = Dataset.from_json(str(folder / f"{workload.kind}.jsonl"), cache_dir=str(folder / "cache"))
    completions = ["completion"] if workload.kind == "sft" else ["chosen", "rejected"]
    lengths = [
        [len(tokenizer.apply_chat_template(row["prompt"] + row[key])["input_ids"]) for key in completions]
        for row in dataset
    ]
    by_length = np.argsort(list(map(max, lengths)))
    micro_batches = np.array_split(by_length, arguments["gradient_accumulation_steps"])
    chosen = np.repeat([rows[len(rows) // 2] for rows in micro_batches], arguments["per_device_train_batch_size"])
    arguments |= {"train_sampling_strategy": "sequential", "max_length": None}

    if workload.kind == "reward":
        model = AutoModelForSequenceClassification.from_pretrained(folder / "model", num_labels=1)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder / "model")
    trainer_class, config_class = {
        "sft": (SFTTrainer, SFTConfig),
        "reward": (RewardTrainer, RewardConfig),
        "dpo": (DPOTrainer, DPOConfig),
    }[workload.kind]
    options = {"ref_model": AutoModelForCausalLM.from_pretrained(folder / "model")} if workload.kind == "dpo" else {}
    trainer = trainer_class(
        model,
        args=config_class(**arguments),
        train_dataset=dataset.select(chosen),
        processing_class=tokenizer,
        **options,
    )
    return trainer, int(np.array(lengths)[chosen].sum())
