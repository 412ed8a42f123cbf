"""Folders with only a config and a tokenizer, in the shapes of large published models, and plans for them."""

import json
from functools import cache

from tests.support.command import here_json
from tests.support.stock import stock_tokenizer


def _shape(model_type, layers, width, mlp_width, heads, kv_heads, vocab_size, **more):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab_size,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": False,
    } | more


LLAMA_1B = _shape("llama", 16, 2048, 8192, 32, 8, 128_256, tie_word_embeddings=True)
LLAMA_8B = _shape("llama", 32, 4096, 14_336, 32, 8, 128_256)
LLAMA_70B = _shape("llama", 80, 8192, 28_672, 64, 8, 128_256)
QWEN3_8B = _shape("qwen3", 36, 4096, 12_288, 32, 8, 151_936, head_dim=128)
GEMMA2_9B = _shape("gemma2", 42, 3584, 14_336, 16, 8, 256_000, head_dim=256, tie_word_embeddings=True)
QWEN3_30B = _shape("qwen3_moe", 48, 2048, 6144, 32, 4, 151_936, head_dim=128) | {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
MIXTRAL = _shape("mixtral", 32, 4096, 14_336, 32, 8, 32_000, num_local_experts=8, num_experts_per_tok=2)
LFM2_1B = _shape("lfm2", 16, 2048, 12_288, 32, 8, 65_536, tie_word_embeddings=True) | {
    "full_attn_idxs": [2, 5, 8, 10, 12, 14]
}
SCORER = {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "score"}}


@cache
def _tokenizer():
    return stock_tokenizer(text="word word word")


def words(tokens):
    return " word" * tokens


def chat(tokens):
    return {"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": words(tokens)}]}


def prompt(tokens):
    return {"prompt": words(tokens), "answer": "So."}


def pair(tokens):
    return {"prompt": "Why?", "chosen": "Yes" + words(tokens), "rejected": "No" + words(tokens)}


class Planner:
    """Plans one stage on eight H100s."""

    def __init__(self, root):
        self._root = root

    def folder(self, config, name="policy", has_template=True):
        folder = self._root / name
        _tokenizer().save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(config))
        if not has_template:
            (folder / "chat_template.jinja").unlink()
        return str(folder)

    def __call__(self, name, model, rows, resources=None, **keys):
        """`model` is a config or a folder."""
        data = self._root / "data.jsonl"
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        start = self.folder(model) if isinstance(model, dict) else model
        stage = {"from": start, "data": str(data), "steps": 10} | keys
        recipe = {"resources": {"workers": 8, "gpu": "H100"} | (resources or {}), "stages": {name: stage}}
        path = self._root / "recipe.yaml"
        path.write_text(json.dumps(recipe))
        return here_json("plan", path, "--store", self._root / "store")["stages"][name]
