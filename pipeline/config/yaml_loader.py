"""A YAML loader without YAML 1.1's surprises: `3e-4` is a number, `010` is ten, and a duplicate key is an error."""

import re
from itertools import chain
from typing import Any, NamedTuple

import yaml

from pipeline.core import limits
from pipeline.core.errors import UsageError

_INT, _FLOAT, _TIMESTAMP, _MERGE = (f"tag:yaml.org,2002:{name}" for name in ("int", "float", "timestamp", "merge"))


class _Extent(NamedTuple):
    values: int
    characters: int
    depth: int


class _Loader(yaml.SafeLoader):
    """Also limits a document's size and depth with its aliases expanded, which is how every later step sees it."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._extents: dict[yaml.Node, _Extent] = {}
        self._values = self._characters = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event: Any = self.peek_event()
        values, characters = self._values, self._characters
        node: Any = super().compose_node(parent, index)
        if not isinstance(event, yaml.AliasEvent):
            self._extents[node] = self._measure(node)
        elif node not in self._extents:
            mark: Any = event.start_mark
            raise yaml.MarkedYAMLError(problem=f"`*{event.anchor}` contains itself", problem_mark=mark)
        extent = self._extents[node]
        self._values, self._characters = values + extent.values, characters + extent.characters
        for found, limit, unit in (
            (self._values, limits.RECIPE_VALUES, "values"),
            (self._characters, limits.RECIPE_CHARACTERS, "characters"),
            (extent.depth, limits.NESTING, "levels of nesting"),
        ):
            if found > limit:
                problem = f"with any aliases expanded, it has over {limit:,} {unit}, the most that Baton reads"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
        return node

    def _measure(self, node: yaml.Node) -> _Extent:
        if isinstance(node, yaml.ScalarNode):
            return _Extent(1, len(node.value), 0)
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        values, characters, depths = zip(_Extent(1, 0, 0), *(self._extents[child] for child in children), strict=True)
        return _Extent(sum(values), sum(characters), max(depths) + 1)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE:
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


# PyYAML follows YAML 1.1, in which 3e-4 is text, 010 is eight and 1:30 is ninety.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in (_INT, _FLOAT, _TIMESTAMP)]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(_INT, re.compile(r"[-+]?[0-9]+(_[0-9]+)*$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    _FLOAT, re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"), list("-+.0123456789")
)
_Loader.add_constructor(_INT, lambda _, node: int(node.value))


def parse_yaml(text: str, where: str) -> Any:
    """Parse YAML text. `where` names its source in error messages."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise UsageError(f"{where}{line}: {error.problem}.{hint}") from None
    except RecursionError:
        raise UsageError(f"{where} has over {limits.NESTING} levels of nesting, the most that Baton reads.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{where} is not YAML: {error}") from None
