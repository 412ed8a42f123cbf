"""The model that a stage starts from."""

from dataclasses import replace
from typing import Any

from pipeline.config.stage import ChatDataConfig, FineTuningConfig
from pipeline.core.errors import UsageError
from pipeline.data.default_templates import DEFAULT_CHAT_TEMPLATE
from pipeline.models.loading import ChosenTemplate
from pipeline.models.spec import ModelSpec
from pipeline.store.manifest import Product
from pipeline.training.context import StageContext


def starting_model(
    context: StageContext[FineTuningConfig], product: Product, template: str, **options: Any
) -> ModelSpec:
    """The spec of a fine-tuning stage's `from`, with the stage's `chat_template` if it sets one.

    `template` is the fallback, for when neither the stage nor the model has a chat template.
    """
    folder = context.inputs["from"].folder()
    assert isinstance(context.config, ChatDataConfig)
    variables = context.config.chat_template_kwargs
    spec = ModelSpec(folder, product, template=template, template_variables=variables, **options)
    if not context.config.chat_template:
        return spec
    if "chat_template" in context.inputs:
        chosen = ChosenTemplate.of_model(context.inputs["chat_template"].folder(weights=False))
    else:
        chosen = ChosenTemplate(context.config.chat_template)
    spec = replace(spec, chosen_template=chosen)
    if spec.adds_turn_tokens and template != DEFAULT_CHAT_TEMPLATE:
        raise UsageError(
            "`chat_template` has special tokens that the model lacks, and this stage cannot teach them. "
            "Set it on an `sft` stage before this one."
        )
    return spec
