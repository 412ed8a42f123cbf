"""What was wrong with the filters by which an earlier Baton made a corpus."""

import ast
import re
from collections.abc import Mapping
from itertools import chain

from pipeline.config.conditions import RULE_SETS, Condition
from pipeline.config.recipe import StageSpec
from pipeline.data.corrections import is_from_earlier_reader
from pipeline.data.layouts.fields import as_flag
from pipeline.store.inputs import Input, UserFunction
from pipeline.store.manifest import Snapshot
from stages.tokenize.config import TokenizeConfig

_MUTATORS = {"add", "append", "extend", "insert", "setdefault", "update"}


def filter_fault(stage: StageSpec, sources: Mapping[str, Input], snapshot: Snapshot) -> str | None:
    config, account = stage.config, snapshot.manifest.details.get("account")
    if not isinstance(config, TokenizeConfig) or account is None or not is_from_earlier_reader(account):
        return None
    for name in chain(*config.filters()):
        function = sources.get(name)
        if isinstance(function, UserFunction):
            has_dropped = any(reason.endswith(f":{function.attribute}`") for reason in account["dropped"])
            if has_dropped and not config.tokenizer and _keeps_state(function):
                return f"the filter `{function.attribute}` remembered the documents of the tokenizer's sample"
        elif name not in RULE_SETS and _was_misread(name):
            return f"the filter `{name}` was misread"
    return None


def _was_misread(text: str) -> bool:
    """Braces and curly quotes were taken for text. Quotes protected nothing, and every number was a float."""
    if re.search(r"\sin\s+\{|[\u201c\u2018]|(?<![.0-9])[0-9]{16}", text):
        return True
    condition = Condition.parse(text)
    quoted = [constant.text for constant in condition.constants if constant.quoted]
    return any(
        ("," in value and condition.operator.endswith("in"))
        or (condition.operator[0] not in "<>" and (re.fullmatch(r"[-+0-9.,e%]+", value) or as_flag(value) is not None))
        for value in quoted
    )


def _keeps_state(function: UserFunction) -> bool:
    """Whether any function in its file changes something that is not one of its local variables."""
    for definition in ast.walk(ast.parse(function.source)):
        if not isinstance(definition, ast.FunctionDef | ast.Lambda):
            continue
        local, changed = set(), set()
        for node in ast.walk(definition):
            match node:
                case ast.Global() | ast.Nonlocal():
                    return True
                case ast.Name(name, ast.Store()):
                    local.add(name)
                case ast.Subscript(owner, _, ast.Store()) | ast.Attribute(owner, _, ast.Store()):
                    changed.add(ast.unparse(owner))
                case ast.Call(ast.Attribute(owner, method)) if method in _MUTATORS:
                    changed.add(ast.unparse(owner))
        if changed - local:
            return True
    return False
