"""A survey of every causal and image-text architecture in the installed transformers.

    python -m tests.support.survey [FAMILY ...]

A tiny random model of each is trained for one step, at a learning rate that changes nothing: by SFT with and without
LoRA, and as a reward model. Each export is compared with the source, in plain transformers.
"""

import gc
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import AutoModelForSequenceClassification
from transformers.utils import logging

from jobs.plan.plan import make_plan
from pipeline.core.errors import UsageError, one_line
from pipeline.data.sequences import TokenSequence
from pipeline.models.export import export_model
from pipeline.models.frozen import FrozenModel
from pipeline.models.spec import ModelSpec
from pipeline.store import Store
from tests.support.small import recipe_of, run_here, snapshot, write_rows
from tests.support.stock import outputs
from tests.support.survey_models import FAMILIES, IDS, build_tiny

RIGHT, REFUSED, UNBUILDABLE, WRONG = "right", "refused", "not buildable", "WRONG"
_STEP = {"from": "./source", "steps": 1, "batch_size": 2, "lr": 1e-9}
STAGES = {
    "sft": _STEP | {"kind": "sft", "data": "chats.jsonl"},
    "lora": _STEP | {"kind": "sft", "data": "chats.jsonl", "lora": {"rank": 2}},
    "reward": _STEP | {"kind": "reward", "data": "pairs.jsonl"},
}


def survey(family, folder, *overrides, run=run_here):
    """Return each stage's outcome, with the reason for it."""
    try:
        auto_class = build_tiny(family, folder / "source")
    except Exception as error:
        return dict.fromkeys(STAGES, (UNBUILDABLE, one_line(error)))
    replies = ["in the forest", "the fox lives in the forest"]
    write_rows(folder / "chats.jsonl", [{"prompt": "where?", "completion": reply} for reply in replies])
    write_rows(
        folder / "pairs.jsonl", [{"prompt": word, "chosen": replies[0], "rejected": replies[1]} for word in "ab"]
    )
    store = Store(folder / "store")
    gc.collect()
    gc.freeze()  # Each stage collects garbage, which is slow with so many families imported.
    outcomes = {}
    for name, block in STAGES.items():
        recipe = recipe_of(folder, *overrides, **{name: block})
        try:
            make_plan(recipe, store)
        except UsageError as error:
            outcomes[name] = REFUSED, str(error).rpartition(".from: ")[2]
            continue
        try:
            run(recipe, store)
            export_model(f"small/{name}", snapshot(store, name), store, folder / name)
            compare = _compare_reward_model if name == "reward" else _compare
            compare(auto_class, folder / "source", folder / name)
            outcomes[name] = RIGHT, ""
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            outcomes[name] = WRONG, f"{one_line(error)} ({Path(place.filename).name}:{place.lineno})"
    return outcomes


def _load(auto_class, folder):
    model, report = auto_class.from_pretrained(folder, output_loading_info=True, use_kernels=False)
    assert not any(report.values()), f"it loads with {report}"
    return model.eval()


def _names(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        return set(file.keys())


@torch.no_grad()
def _compare(auto_class, source, export):
    assert _names(export) == _names(source), f"tensor names differ: {sorted(_names(export) ^ _names(source))[:2]}"
    before, after = auto_class.from_pretrained(source, use_kernels=False).eval(), _load(auto_class, export)
    assert type(after) is type(before)
    torch.testing.assert_close(after.state_dict(), before.state_dict(), atol=1e-6, rtol=0)
    logits = [model(input_ids=IDS, use_cache=False).logits for model in (after, before)]
    torch.testing.assert_close(*logits, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def _compare_reward_model(auto_class, source, export):
    """Its backbone is the source's, and transformers gives a padded batch the scores that Baton gives."""
    before = AutoModelForSequenceClassification.from_pretrained(source, num_labels=1, use_kernels=False)
    after = _load(AutoModelForSequenceClassification, export)
    torch.testing.assert_close(after.base_model.state_dict(), before.base_model.state_dict(), atol=1e-6, rtol=0)
    spec = ModelSpec(export, "reward")
    rows = [IDS[0].tolist(), IDS[0, :9].tolist()]
    batch = spec.chat.tokenizer.pad({"input_ids": rows}, padding_side="right", return_tensors="pt")
    scores = after(**batch, use_cache=False).logits[:, 0] - after.config.score_offset
    ours = outputs(FrozenModel(spec).model, [TokenSequence.for_reward(row, None) for row in rows])
    torch.testing.assert_close(ours, scores, atol=1e-2, rtol=1e-2)


def verdict(outcomes):
    """A family is right if SFT is, and nothing is wrong. Many have no classifier, and are refused as reward models."""
    kinds = [kind for kind, _ in outcomes.values()]
    return WRONG if WRONG in kinds else kinds[0]


def main(families):
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    verdicts = {}
    for family in families:
        with tempfile.TemporaryDirectory() as folder:
            outcomes = survey(family, Path(folder))
        verdicts[family] = verdict(outcomes)
        reasons = {reason: name for name, (_, reason) in reversed(outcomes.items()) if reason}
        notes = "; ".join(f"{name} {outcomes[name][0]}: {reason:.200}" for reason, name in reversed(reasons.items()))
        print(f"{family}: {verdicts[family]}. {notes}", flush=True)
    print(dict(Counter(verdicts.values())))
    return WRONG in verdicts.values()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or FAMILIES))
