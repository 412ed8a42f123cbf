"""What both sides train: the same model shapes, data and global batches. Weights and text are random."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from pipeline.core.devices import default_device

DEVICE = default_device()
ON_GPU = DEVICE.type == "cuda"
STEPS = 3  # The global batches that are timed.

_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|> {{ message.content }} <|end|> {% endfor %}"
    "{% if add_generation_prompt %}<|assistant|> {% endif %}"
)
_SPECIAL_TOKENS = ["<|end|>", "<|pad|>", "<|user|>", "<|assistant|>", "<|unknown|>"]


@dataclass(frozen=True)
class Workload:
    title: str
    kind: str
    model: dict[str, Any]  # For pretraining a recipe's `model`, and otherwise a Hugging Face config.
    batch_size: int
    peer_micro_batch: int  # The most rows that fit.
    peer_checkpointed_micro_batch: int | None = None  # The same with activation checkpointing, if that is tried.


if ON_GPU:
    VOCAB_SIZE = 50_304
    MEAN_PROMPT = 180
    MEAN_COMPLETION = 400
    MAX_TURN = 1900
    _SMALL = {"layers": 12, "width": 768, "context": 1024}
    _LARGE = {"layers": 20, "width": 2048, "context": 2048}
    _QWEN3 = {"num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128}
    _QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 151_936}
    WORKLOADS = {
        "pretrain-small": Workload("Pretraining, 124M", "pretrain", _SMALL, 128, 64),
        "pretrain-large": Workload("Pretraining, 1.13B", "pretrain", _LARGE, 32, 8),
        "sft": Workload("SFT, 0.6B", "sft", _QWEN3, 256, 8, 32),
        "reward": Workload("Reward, 0.6B", "reward", _QWEN3, 128, 8, 16),
        "dpo": Workload("DPO, 0.6B", "dpo", _QWEN3, 128, 4, 16),
    }
else:
    VOCAB_SIZE = 256
    MEAN_PROMPT = 6
    MEAN_COMPLETION = 12
    MAX_TURN = 40
    _QWEN3 = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64, "head_dim": 16}
    _QWEN3 |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": VOCAB_SIZE}
    WORKLOADS = {
        "pretrain-small": Workload("Pretraining, tiny", "pretrain", {"layers": 1, "context": 32}, 8, 4),
        "sft": Workload("SFT, tiny", "sft", _QWEN3, 8, 2, 4),
        "reward": Workload("Reward, tiny", "reward", _QWEN3, 4, 2),
        "dpo": Workload("DPO, tiny", "dpo", _QWEN3, 4, 2),
    }


def write_inputs(folder: Path, workloads: list[Workload]) -> None:
    """Write the folder `model`, and each kind's data as `KIND.jsonl`."""
    tokenizer = _tokenizer()
    tokenizer.save_pretrained(folder / "model")
    tokens = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = AutoConfig.for_model("qwen3", **_QWEN3, **tokens, max_position_embeddings=4096, tie_word_embeddings=True)
    with DEVICE:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")
    for workload in workloads:
        rng = np.random.default_rng(0)
        rows = [_row(workload.kind, rng) for _ in range(STEPS * workload.batch_size)]
        (folder / f"{workload.kind}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _tokenizer() -> PreTrainedTokenizerFast:
    """Each word is one token."""
    words = [*_SPECIAL_TOKENS, *(f"w{number}" for number in range(VOCAB_SIZE - len(_SPECIAL_TOKENS)))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<|unknown|>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", pad_token="<|pad|>", chat_template=_TEMPLATE
    )


def _row(kind: str, rng: np.random.Generator) -> dict[str, Any]:
    def text(length: int) -> str:
        """Words have Zipf's distribution, as in real text."""
        numbers = (VOCAB_SIZE - len(_SPECIAL_TOKENS)) ** rng.random(length) - 1
        return " ".join(f"w{number}" for number in numbers.astype(int))

    def turn(role: str, mean_length: int) -> list[dict[str, str]]:
        length = np.clip(mean_length * rng.lognormal(-0.32, 0.8), 2, MAX_TURN)  # That factor's mean is 1.
        return [{"role": role, "content": text(int(length))}]

    if kind == "pretrain":
        return {"text": text(MAX_TURN)}
    prompt = turn("user", MEAN_PROMPT)
    if kind == "sft":
        return {"prompt": prompt, "completion": turn("assistant", MEAN_COMPLETION)}
    return {
        "prompt": prompt,
        "chosen": turn("assistant", MEAN_COMPLETION),
        "rejected": turn("assistant", MEAN_COMPLETION),
    }
