"""Training one stage on a model in a folder, and opening its export in plain transformers."""

import json

import torch
from transformers import AutoModelForCausalLM

from jobs.plan.plan import make_plan
from pipeline.models.export import export_model
from pipeline.store import Store
from tests.support.small import recipe_of, run_here, snapshot, write_rows
from tests.support.stock import turns

PROMPTS, COMPLETION = ["where?", "where does it live?"], "in the forest"
_DATA = {
    "sft": [{"messages": turns(prompt, COMPLETION)} for prompt in PROMPTS],
    "reward": [{"prompt": prompt, "chosen": COMPLETION, "rejected": "the fox"} for prompt in PROMPTS],
    "pretrain": [{"text": f"the fox {index} lives in the forest. " * 9} for index in range(40)],
}
_DATA["dpo"] = _DATA["reward"]


class Tuning:
    """A stage called `tuned`. By default it takes one step from `source`, at a learning rate that changes nothing."""

    def __init__(self, folder):
        self.folder = folder
        self.source = folder / "source"
        self.store = Store(folder / "store")

    def recipe(self, kind="sft", **settings):
        data = write_rows(self.folder / f"{kind}.jsonl", _DATA[kind])
        block = {"kind": kind, "from": "./source", "data": data.name, "steps": 1, "batch_size": 2, "lr": 1e-9}
        return recipe_of(self.folder, tuned=block | settings)

    def action(self, kind="sft", **settings):
        return make_plan(self.recipe(kind, **settings), self.store).stages[-1].action

    def export(self, kind="sft", **settings):
        """Run the stage, and return the folder of its export."""
        run_here(self.recipe(kind, **settings), self.store)
        export_model("small/tuned", snapshot(self.store, "tuned"), self.store, self.folder / "export")
        return self.folder / "export"


def load(folder, auto_class=AutoModelForCausalLM):
    """Fails if any tensor is missing or unexpected."""
    model, report = auto_class.from_pretrained(folder, output_loading_info=True, use_kernels=False)
    assert not any(report.values()), report
    return model.eval()


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.arange(20, 44)[None], use_cache=False).logits


def assert_same_logits(model, expected):
    torch.testing.assert_close(logits(model), logits(expected), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def completion_loss(model, tokenizer):
    """The mean cross-entropy of the SFT data's completions, each up to its first special token, inclusive."""
    losses = []
    for prompt in PROMPTS:
        prompt_ids = tokenizer.apply_chat_template(turns(prompt), add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(turns(prompt, COMPLETION))["input_ids"]
        log_probs = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)
        for position in range(len(prompt_ids), len(ids)):
            losses.append(-log_probs[position - 1, ids[position]])
            if ids[position] in tokenizer.added_tokens_decoder:
                break
    return float(torch.stack(losses).mean())


def edit_json(path, without=(), **changes):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(kept | changes))
