"""Tiny random models of any architecture in transformers, made by shrinking its default config."""

import copy
import re

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from pipeline.models.conversion import persistent_buffers
from tests.support.stock import stock_tokenizer

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() | MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys())
VOCAB_SIZE = 320
IDS = torch.arange(20, 44)[None]
_MAX_PARAMETERS = 20e6

# The largest value of each key. The first pattern that matches applies.
_LIMITS = {
    r"vocab_size": VOCAB_SIZE,
    r"^(num_hidden_layers|n_layers?|num_layers|depth|decoder_layers|encoder_layers|num_blocks)$": 4,
    r"intermediate|ffn_dim|ffn_hidden|n_inner|d_inner|^dff$|^d_ff$|mlp_dim|block_ff_dim": 64,
    r"^qk_rope_head_dim$|^qk_nope_head_dim$|^rotary_dim$": 8,
    r"head_dim|head_size|^d_kv$|^d_head$|kv_channels|lora_rank|state_size|d_state": 16,
    r"hidden_size|n_embd|d_model|embed_dim|emb_dim|embedding_(size|dim)|^dim$|lru_width|word_embed_proj_dim": 64,
    r"key_value_heads|kv_heads": 4,
    r"heads$|^n_head$": 4,
    r"experts_per_tok|moe_topk|moe_k$|top_k_experts": 2,
    r"experts$": 4,
    r"^n_groups?$|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"max_position|n_positions|max_seq_len": 128,
    r"chunk_size": 16,
    r"codebook_dim|adapter_(in|out)_dim|num_embeddings|projection_dim": 64,
}
# Some default configs leave these to each published model.
_IF_UNSET = {
    "vocabulary_map": {"<image>": VOCAB_SIZE - 1},
    "deepstack_layer_map": [],
}
# Rules of single families that no guess meets. They apply to the config of the text model.
_TEXT_SETTINGS = {
    "bailing_hybrid": {"num_group": 1},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "step3p7": {"sliding_window": 8},
    "xmod": {"default_language": "en_XX"},
}


def _shrunk(config):
    """The keyword arguments for a tiny version of the config."""
    settings = {}
    layers = getattr(config, "num_hidden_layers", None)
    for key, value in vars(config).items():
        limit = next((limit for pattern, limit in _LIMITS.items() if re.search(pattern, key)), None)
        if isinstance(value, PreTrainedConfig):
            settings[key] = _shrunk(value) | {"model_type": value.model_type}
        elif key.startswith("_") or key in ("transformers_version", "ignore_keys_at_rope_validation"):
            continue
        elif re.search(r"(bos|eos|pad)_(token_id|index)", key):
            settings[key] = 0 if key.startswith("bos") else 2
        elif type(value) is int and re.search(r"token_(id|index)$", key):
            settings[key] = VOCAB_SIZE - 1
        elif key == "vision_feature_layer" and isinstance(value, list | tuple):
            settings[key] = [min(layer, 3) for layer in value]
        elif value is None and key in _IF_UNSET:
            settings[key] = copy.deepcopy(_IF_UNSET[key])
        elif type(value) is int and limit:
            settings[key] = min(value, limit)
        elif isinstance(value, list | tuple) and len(value) == layers and layers > 4:
            rare = [kind for kind in value if kind not in value[:4]][:1]
            settings[key] = [*value[: 4 - len(rare)], *rare]
            if limit:
                settings[key] = [min(size, limit) for size in settings[key]]
        else:
            settings[key] = copy.deepcopy(value)
    rope = settings.get("rope_parameters")
    implies_sections = re.search("vl|glm4v|ocr|qwen3_5|omni", config.model_type)
    if isinstance(rope, dict) and (rope.get("mrope_section") or implies_sections):
        half = int(8 * rope.get("partial_rotary_factor", 1))
        rope["mrope_section"] = [half - 2 * (half // 3), half // 3, half // 3]
    return settings


def _variants(settings):
    """Each family has its own rules for how these sizes relate, so a few guesses are tried."""

    def changed(**changes):
        variant = copy.deepcopy(settings)
        text = variant.get("text_config") or variant
        for key, value in changes.items():
            if value is None:
                text.pop(key, None)
            elif key in text:
                text[key] = value
        return variant

    yield settings
    yield changed(head_dim=16, num_key_value_heads=4, num_experts_per_tok=2, num_experts=4, n_routed_experts=4)
    yield changed(
        head_dim=None, qk_head_dim=None, num_key_value_heads=4, num_experts_per_tok=2, n_group=1, topk_group=1
    )
    yield changed(num_heads=8, mamba_n_heads=8, mamba_num_heads=8, mamba_d_head=16, mamba_d_ssm=128, n_mamba_heads=8)
    yield changed(
        num_kv_shared_layers=0, attn_layer_period=2, attn_layer_offset=1, layer_types=None, rope_parameters=None
    )


def build_tiny(family, folder):
    """Save a tiny model, and return its auto class. Raises if none of the guesses gives one that runs."""
    is_image_text = family in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    auto_class = AutoModelForImageTextToText if is_image_text else AutoModelForCausalLM
    config_class = CONFIG_MAPPING[family]
    settings = _shrunk(config_class())
    (settings.get("text_config") or settings).update(_TEXT_SETTINGS.get(family, {}))
    if "is_decoder" in settings and not is_image_text:
        settings |= {"is_decoder": True, "is_encoder_decoder": False}
    errors = []
    for variant in _variants(settings):
        try:
            _build(auto_class, config_class(**variant), folder)
        except Exception as error:
            errors.append(error)
        else:
            return auto_class
    raise errors[0]


@torch.no_grad()
def _build(auto_class, config, folder):
    with torch.device("meta"):
        if auto_class.from_config(copy.deepcopy(config)).num_parameters() > _MAX_PARAMETERS:
            raise ValueError("it cannot be made small")
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32).eval()
    # Nothing keeps its initial value, or a tensor that was lost would be rebuilt as it was.
    for parameter in model.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    for buffer in persistent_buffers(model).values():
        if buffer.is_floating_point():
            is_mask = buffer.dim() > 1 and buffer.any()  # Its zeros may be what makes the model causal.
            buffer += 0.3 * torch.rand_like(buffer) * (buffer != 0 if is_mask else 1)
    if not config.is_encoder_decoder:
        _check_forward(model)
    model.save_pretrained(folder)
    stock_tokenizer().save_pretrained(folder)
    auto_class.from_pretrained(folder)


def _check_forward(model):
    """A model that asks for an image is soundly built. It is for `plan` to refuse it."""
    try:
        logits = model(input_ids=IDS, use_cache=False).logits
    except (TypeError, ValueError) as error:
        if "pixel_values" not in str(error):
            raise
    else:
        assert logits.isfinite().all()
