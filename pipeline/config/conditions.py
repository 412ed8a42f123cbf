"""A filter that compares a column with constants, such as `score >= 3` or `language in [en, de]`."""

import re
from dataclasses import dataclass
from typing import Self

RULE_SETS = ("gopher", "c4", "fineweb")

_CONDITION = re.compile(r"\s*(?P<column>[^<>=!]+?)\s*(?P<operator>[<>=!]=|[<>=]|\s(?:not )?in\s)\s*(?P<value>[^<>=].*)")
_NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?")
_QUOTED = r"""'[^']*'|"[^"]*"|\u201c[^\u201d]*\u201d|\u2018[^\u2019]*\u2019"""
_UNQUOTED = r"""[^\s,'"\u201c\u2018\[({][^,]*"""
_ITEM = re.compile(rf"\s*(?:(?P<quoted>{_QUOTED})\s*|(?P<unquoted>{_UNQUOTED}))(?:,|$)")
_SECOND_CONDITION = re.compile(r"[^\s,]\s+(and|or|AND|OR)\s+[^\s,]|&&|\|\||[<>=]")
_BRACKETS = ("[]", "()", "{}")


@dataclass(frozen=True)
class Constant:
    text: str  # As written, since YAML would read Norwegian, `no`, as false.
    quoted: bool  # Then it is text, even if it looks like a number or a boolean.


@dataclass(frozen=True)
class Condition:
    column: str
    operator: str
    constants: list[Constant]  # Several only after `in`.

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _CONDITION.fullmatch(text)
        if not match:
            raise ValueError(
                f"`{text:.80}` is not a filter. Write `file.py:name`, a condition such as `score >= 3`, "
                f"or one of {', '.join(RULE_SETS)}"
            )
        operator = match["operator"].strip()
        value = match["value"].strip()
        takes_list = operator.endswith("in")
        is_list = value[:1] + value[-1:] in _BRACKETS
        if is_list and not takes_list:
            raise ValueError(
                f"`{operator}` compares with one value, and `{value:.80}` is a list. "
                "Write `in` or `not in` before a list, or put the value in quotes"
            )
        constants = _parse_constants(value[1:-1] if is_list else value)
        unquoted = re.sub(_QUOTED, "''", value)
        if _SECOND_CONDITION.search(unquoted) or (len(constants) > 1 and not takes_list):
            raise ValueError(
                f"`{text:.80}` seems to have several conditions. List them, and a document must meet them all. "
                "For several values write `in [a, b]`, or put one value in quotes"
            )
        if not constants or any(unquoted.count(pair[0]) != unquoted.count(pair[1]) for pair in _BRACKETS):
            raise ValueError(
                f"cannot read the values of `{text:.80}`. Write them as in `in [a, 'b, c']`, "
                "with quotes around any that has a comma, a bracket or a quote"
            )
        if operator[0] in "<>" and not _NUMBER.fullmatch(constants[0].text):
            raise ValueError(f"`{operator}` compares with a number, and `{value:.80}` is not one")
        return cls(match["column"], "==" if operator == "=" else operator, constants)


def _parse_constants(text: str) -> list[Constant]:
    """Split at the commas outside quotes. Returns none if the text is malformed."""
    constants = []
    text = text.strip()
    while text:
        item = _ITEM.match(text)
        if not item:
            return []
        value = item["quoted"][1:-1] if item["quoted"] else item["unquoted"]
        constants.append(Constant(value.strip(), quoted=bool(item["quoted"])))
        text = text[item.end() :]
    return constants
