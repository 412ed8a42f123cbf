"""Loading the stock model that a TRL trainer is given, and making an ordinary artifact of what it saves."""

import shutil
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor

from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import BatonError
from pipeline.data.default_templates import CONTINUATION_TEMPLATE
from pipeline.models import lora
from pipeline.models.loading import declared_stop_ids, load_chat
from pipeline.models.saving import save_all_but_weights
from pipeline.models.spec import ModelSpec
from pipeline.training.context import StageContext
from stages.trl.config import TRLConfig


def stock_spec(config: TRLConfig, folder: Path) -> ModelSpec:
    return ModelSpec(folder, config.product, new_head=config.product == "reward")


def load_stock(config: TRLConfig, folder: Path, **options: Any) -> Any:
    """The model has the folder's own config, as it would in a TRL script."""
    if config.product == "reward":
        options["num_labels"] = 1
    return stock_spec(config, folder).from_pretrained(**options)


def master_weights(model: Any, pg: ProcessGroup) -> dict[str, Tensor]:
    """Gather the fp32 weights to rank 0. The trainer saves their bf16 copy, in which small updates are rounded away."""
    from deepspeed.utils import safe_get_full_fp32_param

    weights = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            weight = safe_get_full_fp32_param(parameter)  # Every rank takes part.
            if pg.is_main and weight is not None:
                weights[name] = weight.cpu()
    return weights


def save_as_ordinary(
    context: StageContext[TRLConfig], trained: Path, masters: dict[str, Tensor], plain_text: bool, folder: Path
) -> None:
    """Save what the trainer saved as other stages do: in fp32, with any adapter merged in, and with no pickles."""
    config = context.config
    source = stock_spec(config, context.inputs["from"].folder())
    stop_ids = [*declared_stop_ids(source.folder), *declared_stop_ids(trained)]
    args: dict[str, Any] = config.args
    variables = source.chat.template.defaults | (args.get("chat_template_kwargs") or config.chat_template_kwargs)
    template = CONTINUATION_TEMPLATE if config.product == "chat" else None
    chat = load_chat(trained, template, stop_ids, variables=variables)
    model = load_stock(config, source.folder if config.lora else trained, dtype=torch.float32)
    model.load_state_dict(masters, strict=False)
    if config.product == "reward" and plain_text:  # It must score text in the form that it was trained on.
        bos = "{{ bos_token }}" if chat.adds_bos else ""
        chat.tokenizer.chat_template = bos + CONTINUATION_TEMPLATE
    if config.lora:
        if len(chat.tokenizer) > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(len(chat.tokenizer), mean_resizing=False)
        model = PeftModel.from_pretrained(model, trained).merge_and_unload()
        (folder / lora.FOLDER).mkdir(parents=True)
        for path in trained.glob("adapter_*"):
            shutil.copyfile(path, folder / lora.FOLDER / path.name)
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            raise BatonError(f"`{name}` is not finite: training has diverged. Lower `args.learning_rate`.")
    if hasattr(model.config, "score_offset"):  # Training has invalidated the starting reward model's normalisation.
        model.config.score_offset = 0.0
        model.config.score_scale = 1.0
    if hasattr(source.config.get_text_config(), "use_cache"):  # The trainer switches it off.
        model.config.get_text_config().use_cache = source.config.get_text_config().use_cache
    model.save_pretrained(folder)
    save_all_but_weights(source, model, folder, chat)
