"""Document filters: a user's function, a condition on a column, or a published rule set from datatrove."""

import gc
import inspect
import operator
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from ctypes import c_float
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from importlib.metadata import PackageNotFoundError, version
from numbers import Integral, Real
from pathlib import PurePosixPath
from typing import Any

from pipeline.config.conditions import RULE_SETS, Condition, Constant
from pipeline.config.sources import normalize_column
from pipeline.core.errors import UsageError, suggest
from pipeline.data.layouts.fields import Fields, as_flag, as_number, brief, is_missing
from pipeline.data.rows import Document
from pipeline.data.stats import Dropped, Malformed, RowOutcome
from pipeline.store.code.loading import LoadedCode
from pipeline.store.inputs import UserFunction

# Returns the document, whose text it may have cleaned, or raises `Dropped`.
Filter = Callable[[Document], Document]

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_INTEGER = re.compile(r"\s*[-+]?[0-9]{1,300}\s*")
_TEXT_ALIASES = ("doc", "document", "content", "body", "page", "s", "t", "x")
_DATATROVE_CLASSES = {
    "gopher": ("GopherRepetitionFilter", "GopherQualityFilter"),
    "c4": ("C4QualityFilter",),
    "fineweb": ("FineWebQualityFilter",),
}


@dataclass(frozen=True)
class FilterChain:
    """Filters as a recipe names them. They are loaded on first use, and until then the chain can be pickled."""

    names: Sequence[str]
    functions: Mapping[str, UserFunction]  # By name.

    def without_rule_sets(self) -> "FilterChain":
        return replace(self, names=[name for name in self.names if name not in RULE_SETS])

    def fresh(self) -> "FilterChain":
        """Return a copy that loads the user's functions again, so that they keep no state from earlier documents."""
        return replace(self)

    @cached_property
    def _filters(self) -> list[Filter]:
        return [_UserFilter(self.functions[name]) if name in self.functions else _builtin(name) for name in self.names]

    def __call__(self, outcome: RowOutcome) -> RowOutcome:
        if not (outcome.kept and self.names):
            return outcome
        document = outcome.result
        try:
            for apply in self._filters:
                document = apply(document)
        except (Dropped, Malformed) as error:
            return outcome._replace(result=error)
        if document.text.split() != outcome.result.text.split():
            outcome = outcome._replace(repaired=[*outcome.repaired, "c4 removed lines or citations"])
        return outcome._replace(result=document)


def rules_version() -> str:
    try:
        version("spacy")
        return version("datatrove")
    except PackageNotFoundError:
        raise UsageError(f"The filters {', '.join(RULE_SETS)} need datatrove. Install `baton-lm[filters]`") from None


@cache
def _builtin(source: str) -> Filter:
    if source in RULE_SETS:
        rules_version()
        from datatrove.pipeline import filters

        return partial(_apply_rules, source, [getattr(filters, name)() for name in _DATATROVE_CLASSES[source]])
    return partial(_apply_condition, source, Condition.parse(source))


def _apply_rules(name: str, rules: Sequence[Any], document: Document) -> Document:
    from datatrove.data import Document as Page

    page = Page(document.text, id="")
    for rule in rules:
        verdict = rule.filter(page)  # True, or else (False, reason).
        if verdict is not True:
            raise Dropped(f"{name}: {verdict[1].removeprefix(f'{name}_')}")
    return replace(document, text=page.text)


def _apply_condition(text: str, condition: Condition, document: Document) -> Document:
    try:
        value = Fields(document.columns).at_path(condition.column)
    except Malformed:
        hint = suggest(condition.column, map(str, document.columns))
        raise Malformed(f"the filter `{text}` needs the column `{condition.column}`. {hint}") from None
    if is_missing(value) or value == "":
        raise Dropped(f"no value for `{text}`")
    if isinstance(value, list | dict):
        raise Malformed(f"the filter `{text}` needs one value, and found {brief(value)}. Use a function")
    if condition.operator in _ORDERINGS:
        compare = _ORDERINGS[condition.operator]
        number = _number(value, f"`{condition.column}`")
        limit = _number(condition.constants[0].text, "the limit")
        passes = compare(limit if _same_number(number, limit) else number, limit)
    else:
        is_listed = any(_equal(value, constant) for constant in condition.constants)
        passes = is_listed == (condition.operator in ("==", "in"))
    if not passes:
        raise Dropped(f"fails `{text}`")
    return document


def _equal(value: Any, constant: Constant) -> bool:
    """Compare so that a CSV file, in which every value is text, gives what a typed file gives."""
    if not constant.quoted:
        with suppress(Malformed):
            return _same_number(_number(value, ""), _number(constant.text, ""))
        if as_flag(value) is not None and as_flag(constant.text) is not None:
            return as_flag(value) == as_flag(constant.text)
    if isinstance(value, float) and value.is_integer() and _INTEGER.fullmatch(constant.text):
        value = int(value)  # pandas stores a column of integers as floats if it has a null.
    return str(value).strip().lower() == constant.text.lower()


def _number(value: Any, what: str) -> float:
    """An integer stays one, since a float cannot tell neighbouring 64-bit ids apart."""
    return int(str(value)) if _INTEGER.fullmatch(str(value)) else as_number(value, what)


def _same_number(value: float, constant: float) -> bool:
    """Parquet often holds a score in float32, in which 0.65 is a little less."""
    return value == constant or (constant % 1 != 0 and value == c_float(constant).value)


def _is_verdict(result: Any) -> bool:
    """Whether a filter's result can be taken as true or false. A count or a regex's matches can, and a score cannot."""
    if isinstance(result, list):
        return all(isinstance(match, str | tuple) for match in result)
    is_score_or_label = isinstance(result, Real | str | tuple | dict) and not isinstance(result, Integral)
    return not (is_score_or_label or isinstance(result, Iterator) or inspect.isawaitable(result))


class _UserFilter:
    """Calls `function(text, **columns)`, with the columns that its parameters name."""

    def __init__(self, source: UserFunction) -> None:
        self._name = f"{PurePosixPath(source.file).name}:{source.attribute}"
        gc.collect()  # Frees the last shard's modules, which may hold a model.
        self._code = LoadedCode(source.files.project, source.files)
        self._function: Any = getattr(self._code.module, source.attribute, None)
        if not callable(self._function):
            raise UsageError(f"{source.name} is not a function.")
        parameters = inspect.signature(self._function).parameters.values()
        variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        self._parameters = [parameter for parameter in parameters if parameter.kind not in variadic]
        self._takes_any_column = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)

    def __call__(self, document: Document) -> Document:
        arguments = self._arguments(document)
        with self._code.tracer.running(), redirect_stdout(sys.stderr):
            try:
                verdict = self._function(**arguments)
            except Exception as error:
                frames = "".join(traceback.format_tb(error.__traceback__)[1:])
                raise UsageError(
                    f"{self._name} raised {type(error).__name__}: {error}\n{frames}The row: {document.columns!r:.500}"
                ) from None
        if hasattr(verdict, "tolist"):  # An array, a tensor or a series.
            verdict = verdict.tolist()
        if isinstance(verdict, list) and len(verdict) == 1 and isinstance(verdict[0], int):
            [verdict] = verdict  # A classifier's prediction for a batch of one.
        if not _is_verdict(verdict):
            raise UsageError(
                f"{self._name} must return true to keep a document, or false, and returned {verdict!r:.80}"
            )
        if not verdict:
            raise Dropped(f"fails `{self._name}`")
        return document

    def _arguments(self, document: Document) -> dict[str, Any]:
        """`text` is the document, whatever its column is called. So is a first parameter such as `doc`."""
        columns = {normalize_column(name): value for name, value in document.columns.items()}
        names = [parameter.name for parameter in self._parameters]
        is_alias = "text" not in names and names and names[0] in _TEXT_ALIASES and names[0] not in columns
        columns[names[0] if is_alias else "text"] = document.text
        arguments = dict(columns) if self._takes_any_column else {}
        for parameter in self._parameters:
            column = normalize_column(parameter.name)
            if column in columns:
                arguments[parameter.name] = columns[column]
            elif parameter.default is parameter.empty:
                hint = suggest(parameter.name, columns)
                raise Malformed(f"{self._name} needs the column `{parameter.name}`. {hint}")
        return arguments
