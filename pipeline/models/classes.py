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
    """An image-text model is loaded whole, as the class that it was published as, so that it is saved whole too."""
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
        published_as_such = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)].__name__ in (config.architectures or ())
        if published_as_such or not is_causal:
            return AutoModelForImageTextToText
    return AutoModelForCausalLM


def uniform_setting(config: PreTrainedConfig, key: str, default: Any = None) -> Any:
    """The value that all the text's layers share, or `default`. transformers raises if it differs among them."""
    config = config.get_text_config()
    if key in (config.per_layer_attributes or ()):
        return default
    return getattr(config, key, default)


def text_decoder(model: PreTrainedModel) -> nn.Module:
    """The module that has the text's transformer blocks. In a text-only model, that is its whole backbone."""
    if model.config.get_text_config() is model.config:
        return model.base_model
    decoder = model.get_decoder()
    return model.base_model if decoder is model else decoder


def freeze_other_modalities(model: PreTrainedModel) -> None:
    """Freeze what text does not pass through, such as a vision tower, which weight decay would wear down."""
    decoder = text_decoder(model)
    if decoder is model.base_model:
        return
    heads = [model.get_input_embeddings(), model.get_output_embeddings(), getattr(model, "score", None)]
    trained = {parameter for module in (decoder, *filter(None, heads)) for parameter in module.parameters()}
    for parameter in model.parameters():
        if parameter not in trained:
            parameter.requires_grad_(False)
