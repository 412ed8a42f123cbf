"""Parses recipes, overrides and the values of `--vary` as YAML 1.2, with ruamel.yaml.

In YAML 1.2, `3e-4` is a number, `010` is ten, and `no` is text, as in `language: no`. People also write `yes` and `no`
for flags, so an unquoted one is parsed as a `FlagWord`, and the type of its key decides what it means.
"""

import json
from typing import Any, get_args

from pydantic import JsonValue
from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import Node

from pipeline.core import limits
from pipeline.core.errors import UsageError

_TRUE_WORDS = ("yes", "Yes", "YES", "on", "On", "ON")
_FALSE_WORDS = ("no", "No", "NO", "off", "Off", "OFF")


class FlagWord(str):
    """An unquoted `yes`, `no`, `on` or `off`. It is text, until `resolve_flags` makes it a boolean."""


def parse_yaml(text: str, where: str) -> Any:
    """Parse YAML text. `where` names its source in error messages."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    yaml.composer.warn_double_anchors = False  # `_check_document` refuses them.
    try:
        return yaml.load(text)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise UsageError(f"{where}{line}: {error.problem}.{hint}") from None
    except RecursionError:
        raise UsageError(f"{where} has over {limits.NESTING} levels of nesting, the most that Baton reads.") from None
    # ruamel.yaml asserts the version in a `%YAML` line, and does not check a value against its explicit tag.
    except (YAMLError, AssertionError, LookupError, TypeError, ValueError) as error:
        raise UsageError(f"{where} is not YAML: {error}") from None


def dump_yaml(value: Any) -> str:
    """Write a value on one line, such that `parse_yaml` gives it back. JSON alone would quote a `FlagWord`."""
    if isinstance(value, FlagWord):
        return str(value)
    if isinstance(value, list):
        return "[" + ", ".join(map(dump_yaml, value)) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{dump_yaml(key)}: {dump_yaml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


def resolve_flags(value: Any, annotation: Any = Any) -> Any:
    """Replace each `FlagWord` in a value by its boolean, if the value's type allows one there.

    Untyped values, such as `chat_template_kwargs`, allow one: as text, `enable_thinking: no` would count as true.
    """
    if not _allows_bool(annotation):
        return value
    if isinstance(value, FlagWord):
        return value in _TRUE_WORDS
    if type(value) is list:
        return [resolve_flags(item) for item in value]
    if type(value) is dict:
        return {key: resolve_flags(item) for key, item in value.items()}
    return value


def _allows_bool(annotation: Any) -> bool:
    return annotation in (bool, Any, JsonValue, object, dict, list) or any(map(_allows_bool, get_args(annotation)))


class _Constructor(SafeConstructor):
    """Checks a document, and builds it with text for keys and for dates."""

    def construct_document(self, node: Node) -> Any:
        _check_document(node)
        return super().construct_document(node)

    def construct_mapping(self, node: Node, deep: bool = False) -> dict[str, Any]:
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}

    def construct_text(self, node: ScalarNode) -> str:
        text = self.construct_scalar(node)
        is_plain = node.style is None and node.ctag.handle is None  # It has neither quotes nor `!!str`.
        if is_plain and text in _TRUE_WORDS + _FALSE_WORDS:
            return FlagWord(text)
        # JSON escapes an emoji as a pair of surrogates, which ruamel.yaml leaves as two characters.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


for _tag in ("str", "timestamp", "value"):  # The last is a bare `=`.
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _Constructor.construct_text)


def _check_document(root: Node) -> None:
    """Refuse a duplicate key or anchor, and a document that is too large once its aliases are expanded."""
    anchors: dict[str, Node] = {}
    values = 0
    characters = 0
    pending: list[tuple[Node, tuple[Node, ...]]] = [(root, ())]
    while pending:
        node, ancestors = pending.pop()
        if node in ancestors:
            raise _error_at(node, f"`&{node.anchor}` contains itself")
        if node.anchor and anchors.setdefault(node.anchor, node) is not node:
            raise _error_at(node, f"`&{node.anchor}` is given twice")
        values += 1
        if isinstance(node, ScalarNode):
            characters += len(node.value)
        _check_limit(node, values, limits.RECIPE_VALUES, "values")
        _check_limit(node, characters, limits.RECIPE_CHARACTERS, "characters")
        _check_limit(node, len(ancestors), limits.NESTING, "levels of nesting")

        path = (*ancestors, node)
        if isinstance(node, MappingNode):
            _check_unique_keys(node)
            pending += [(child, path) for pair in reversed(node.value) for child in pair]
        elif isinstance(node, SequenceNode):
            pending += [(child, path) for child in reversed(node.value)]


def _check_unique_keys(mapping: MappingNode) -> None:
    """ruamel.yaml's own check skips a mapping that has `<<`, and prints both values, which may be secrets."""
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, ScalarNode):
            if key.value in seen:
                raise _error_at(key, f"`{key.value}` is given twice")
            seen.add(key.value)


def _check_limit(node: Node, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise _error_at(node, f"with any aliases expanded, it has over {limit:,} {unit}, the most that Baton reads")


def _error_at(node: Node, problem: str) -> MarkedYAMLError:
    return MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
