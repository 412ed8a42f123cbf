"""Whether some models can be averaged, from their configs and tokenizers alone."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from pipeline.core.errors import UsageError
from pipeline.models.spec import ModelSpec
from pipeline.store.inputs import Input
from pipeline.store.lineage import flatten_dict

# These say how a model was saved, trained or run, and not what its weights compute.
_INCIDENTAL_KEY = re.compile(
    r"_.*|architectures|dtype|.*_version|use_cache|only_pretrained|(bos|eos|pad)_token_id|id2label|label2id"
    r"|problem_type|score_offset|score_scale|initializer_range|output_.*|return_dict|chunk_size_feed_forward"
    r"|router_\w+_loss_coef|router_jitter_noise|.*dropout.*|.*_pdrop|pretraining_tp|max_window_layers"
    r"|auto_map|tokenizer_class|cache_implementation|gradient_checkpointing|task_specific_params"
    r"|head_dim"  # It may be null for its default, and the tensors' shapes show it.
)
_CONTEXT = "max_position_embeddings"
_ROPES_THAT_READ_CONTEXT = ("dynamic", "yarn", "longrope")


class Difference(NamedTuple):
    """A config's key on which two models disagree."""

    key: str
    values: tuple[Any, Any]
    changes_outputs: bool

    def __str__(self) -> str:
        return f"`{self.key}`: {self.values[0]} against {self.values[1]}"


def leading_model(specs: Mapping[str, ModelSpec]) -> str:
    """The model whose config, tokenizer and chat template the average gets: the first chat model, or else the first."""
    chat_models = [name for name, spec in specs.items() if spec.product == "chat"]
    return (chat_models or list(specs))[0]


def check_models(models: Mapping[str, Input], allow_different_configs: bool) -> list[str]:
    """Raise a `UsageError` unless the models, given by name, can be averaged. Return any warnings."""
    specs = {name: ModelSpec(model.folder(weights=False), model.product()) for name, model in models.items()}
    for name, spec in specs.items():
        if spec.quantisation:
            raise UsageError(f"`{name}` is quantised with {spec.quantisation}. Name the model that it was made from.")
    leader = leading_model(specs)
    warnings = []
    for name, spec in specs.items():
        they_differ = f"`{leader}` and `{name}` differ in"
        fault = _mismatch(specs[leader], spec)
        if fault:
            raise UsageError(f"{they_differ} {fault}. Only models of one shape and vocabulary can be averaged.")
        differences = list(_differences(specs[leader].config, spec.config))
        conflicts = [str(difference) for difference in differences if difference.changes_outputs]
        if conflicts and not allow_different_configs:
            raise UsageError(
                f"{they_differ} {'; '.join(conflicts):.400}. So the same weights mean something else in each. "
                f"To average them anyway, with the config of `{leader}`, set `allow_different_configs: true`."
            )
        others = [f"`{difference.key}`" for difference in differences]
        if spec.product != "base" and _template(specs[leader]) != _template(spec):
            others.append("their chat templates")
        if others:
            warnings.append(f"{they_differ} {', '.join(others)}. The average follows `{leader}`.")
    return warnings


def _mismatch(first: ModelSpec, second: ModelSpec) -> str | None:
    first_layout = _layout(first)
    second_layout = _layout(second)
    for what in first_layout | second_layout:
        values = [layout.get(what, "none") for layout in (first_layout, second_layout)]
        if values[0] != values[1]:
            return f"{what}: {values[0]} against {values[1]}"
    return None


def _layout(spec: ModelSpec) -> dict[str, Any]:
    """All that must be equal, by its description. A tied tensor is listed once."""
    vocabulary = spec.chat.tokenizer.get_vocab()
    tensors = dict(spec.skeleton.named_parameters()) | dict(spec.skeleton.named_buffers())
    stored = spec.skeleton.state_dict()
    return {
        "their family": spec.config.model_type,
        "their number of tokens": len(vocabulary),
        **{f"the id of the token {token!r}": index for token, index in sorted(vocabulary.items())},
        "their number of attention heads": spec.dimensions.heads,
        **{f"the shape of `{name}`": list(tensor.shape) for name, tensor in tensors.items() if name in stored},
    }


def _differences(first: PreTrainedConfig, second: PreTrainedConfig, prefix: str = "") -> Iterator[Difference]:
    """Compare two configs of one family, with those of their parts. A key that only one has is some tool's note."""
    for key in sorted(vars(first).keys() & vars(second).keys()):
        values = vars(first)[key], vars(second)[key]
        if key == "rope_parameters":
            values = _plain_rope(values[0]), _plain_rope(values[1])
        if all(isinstance(value, PreTrainedConfig) for value in values):
            yield from _differences(*values, prefix=f"{prefix}{key}.")
        elif values[0] != values[1] and not _INCIDENTAL_KEY.fullmatch(key):
            yield Difference(prefix + key, values, changes_outputs=key != _CONTEXT or _rope_reads_context(first))


def _plain_rope(rope: Any) -> Any:
    """Leave out what only some versions of transformers write: `rope_type`'s older name, and a default."""
    if not isinstance(rope, dict):
        return rope
    plain = {key: _plain_rope(value) for key, value in rope.items() if key != "type"}
    if plain.get("partial_rotary_factor") == 1:
        del plain["partial_rotary_factor"]
    return plain


def _rope_reads_context(config: PreTrainedConfig) -> bool:
    """Otherwise the context length is only a limit."""
    rope = flatten_dict(getattr(config, "rope_parameters", None) or {})
    return any(key.endswith("rope_type") and value in _ROPES_THAT_READ_CONTEXT for key, value in rope)


def _template(spec: ModelSpec) -> tuple[Any, Any]:
    return spec.chat.tokenizer.chat_template, spec.chat.template.defaults
