"""Which of transformers' classes a model is loaded as, and which part of it Baton trains."""

from typing import Any

from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)

from pipeline.core.errors import UsageError


def auto_class_for(config: PreTrainedConfig, scores: bool) -> Any:
    """Return the `AutoModel` class: a sequence classifier if `scores` is set, and otherwise a language model.

    An image-text model is loaded as the class that it was published as, so that its vision tower is saved too.
    """
    family = config.model_type
    if config.is_encoder_decoder:
        raise UsageError(f"{family} is an encoder-decoder model, which only `baton generate` supports.")
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    is_image_text = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        raise UsageError(f"{family} attends to both sides (a masked LM). Baton needs a causal language model.")
    has_custom_code = hasattr(config, "auto_map")
    if scores:
        if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING and not has_custom_code:
            raise UsageError(
                f"transformers has no classifier for {family}, so it cannot be a reward model or a critic."
            )
        return AutoModelForSequenceClassification
    if is_image_text:
        image_text_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)].__name__
        if image_text_class in (config.architectures or ()) or not is_causal:
            return AutoModelForImageTextToText
    return AutoModelForCausalLM


def uniform_setting(config: PreTrainedConfig, key: str, default: Any = None) -> Any:
    """A setting of the text model, or `default` if it differs by layer, in which case transformers would raise."""
    config = config.get_text_config()
    if key in (config.per_layer_attributes or ()):
        return default
    return getattr(config, key, default)


def set_pad_token(config: PreTrainedConfig, token: int | None) -> None:
    """A classifier finds each row's last token by the pad token. Some read it from the config of their text model."""
    config.pad_token_id = token
    config.get_text_config().pad_token_id = token


def text_decoder(model: PreTrainedModel) -> nn.Module:
    """The module with the language model's transformer blocks. In a text-only model, that is its whole backbone."""
    if model.config.get_text_config() is model.config:
        return model.base_model
    decoder = model.get_decoder()
    return model.base_model if decoder is model else decoder


def freeze_other_modalities(model: PreTrainedModel) -> None:
    """Freeze what gets no gradient from text, such as a vision tower. Weight decay would otherwise shrink it."""
    decoder = text_decoder(model)
    if decoder is model.base_model:
        return
    heads = [model.get_input_embeddings(), model.get_output_embeddings(), getattr(model, "score", None)]
    text_modules = [decoder, *filter(None, heads)]
    trained = {parameter for module in text_modules for parameter in module.parameters()}
    for parameter in model.parameters():
        if parameter not in trained:
            parameter.requires_grad_(False)
