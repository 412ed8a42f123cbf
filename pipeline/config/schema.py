"""A JSON Schema of recipes, including their shorthands, for editors. It checks less than `baton plan` does."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from pipeline.config.recipe import Kinds, RecipeConfig
from pipeline.config.values import BaseConfig

_AUTOMATIC = {"enum": [None, "auto"]}
_MAY_BE_A_STRING = ("Source", "CorpusSource", "EvaluationSource", "DecontaminationSource", "Architecture")


def recipe_schema(kinds: Kinds) -> dict[str, Any]:
    models: list[type[BaseConfig]] = [RecipeConfig, *(kind.config for kind in kinds.values())]
    blocks = models_json_schema([(model, "validation") for model in models])[1]["$defs"]
    blocks.pop("JsonValue", None)
    # Users' schemas may refer to these definitions, so they are published under the stable names `*Settings`.
    published = {name: kind.config.__name__.replace("Config", "Settings") for name, kind in kinds.items()}
    for name, kind in kinds.items():
        block = blocks.pop(kind.config.__name__) | {"title": published[name]}
        block["properties"] |= dict(kind.config.shorthands)
        blocks[published[name]] = block
    for name, block in blocks.items():
        block["required"] = [key for key in block.get("required", ()) if key not in ("kind", "name")]
        block["properties"] = {key: _or_automatic(field_schema) for key, field_schema in block["properties"].items()}
        block["type"] = ["object", "string" if name in _MAY_BE_A_STRING else "null"]

    def when(condition: dict[str, Any], kind: str) -> dict[str, Any]:
        return {"if": condition, "then": {"$ref": f"#/$defs/{published[kind]}"}}

    explicit_kind = {
        "required": ["kind"],
        "properties": {"kind": {"anyOf": [{"enum": list(kinds)}, {"pattern": r"\.py:\w+$"}]}},
    }
    by_kind = [
        when({"type": "object", "required": ["kind"], "properties": {"kind": {"const": kind}}}, kind) for kind in kinds
    ]
    recipe = blocks.pop(RecipeConfig.__name__)
    recipe["properties"]["stages"] = {
        "type": "object",
        "minProperties": 1,
        "properties": {kind: when({"not": {"required": ["kind"]}}, kind) for kind in kinds},
        "additionalProperties": explicit_kind,
        "allOf": [{"additionalProperties": {"allOf": by_kind}}],
    }
    return {"$schema": GenerateJsonSchema.schema_dialect, **recipe, "title": "A Baton recipe", "$defs": blocks}


def _or_automatic(field_schema: dict[str, Any]) -> dict[str, Any]:
    """Extend a field's schema to accept `null` and `auto`, which select the default."""
    annotations = {name: field_schema.pop(name) for name in ("description", "default") if name in field_schema}
    field_schema.pop("title", None)
    return annotations | {"anyOf": [*field_schema.get("anyOf", [field_schema]), _AUTOMATIC]}
