"""What a chat template reads besides the conversation: the date, and the variables that its model was trained with.

A model's template is saved with a line in front for each such variable, which sets it unless the caller has. So it is
the default in whatever renders the template, such as transformers or vLLM. Baton takes those lines off when it loads
the template, because TRL recognises a published template by its exact text.
"""

import ast
import re
from collections.abc import Mapping
from datetime import datetime
from string import Template
from typing import Any

from pipeline.data.rows import TemplateArgs

Templates = str | dict[str, str] | None  # A tokenizer's `chat_template`: one, or several by name.

# What a template takes for today in training and evaluation, whose tokens must be the same on every day.
_FIXED_DATE = datetime(2026, 1, 1)
_DIRECTIVES = ["%-d", "%-m", *(f"%{letter}" for letter in "aAbBcdDeFHIjmMpRSTxXyYzZ")]
_REPLACEMENTS = "".join(f" | replace('{directive}', '{_FIXED_DATE.strftime(directive)}')" for directive in _DIRECTIVES)
# It hides transformers' function of that name. A template can be passed only plain data, and no function.
_DATE_MACRO = "{% macro strftime_now(format) %}{{ format" + _REPLACEMENTS + " }}{% endmacro %}\n"

_DEFAULT_LINE = Template("{% if $name is not defined %}{% set $name = $value %}{% endif %}{# As in training. #}\n")
_DEFAULT = re.compile(r"\{% if (\w+) is not defined %\}\{% set \1 = (.*) %\}\{% endif %\}\{# As in training\. #\}\n")
_PART_OF_THE_REQUEST = ("tools", "documents")


def with_fixed_date(template: str) -> str:
    return _DATE_MACRO + template if "strftime_now" in template else template


def variables_read_by(templates: Templates, variables: TemplateArgs) -> dict[str, Any]:
    """Those of a stage's `chat_template_kwargs` that become the model's defaults."""
    text = "\n".join(templates.values()) if isinstance(templates, Mapping) else templates or ""
    names = set(re.findall(r"[^\W\d]\w*", text)).difference(_PART_OF_THE_REQUEST)
    return {name: value for name, value in variables.items() if name in names}


def default_lines(defaults: TemplateArgs) -> str:
    return "".join(_DEFAULT_LINE.substitute(name=name, value=repr(defaults[name])) for name in sorted(defaults))


def with_defaults(templates: Templates, defaults: TemplateArgs) -> Templates:
    """The templates as they are saved."""
    if templates is None:
        return None
    lines = default_lines(defaults)
    if isinstance(templates, str):
        return lines + templates
    return {name: lines + text for name, text in templates.items()}


def split_defaults(templates: Templates) -> tuple[Templates, dict[str, Any]]:
    """The inverse of `with_defaults`."""
    defaults: dict[str, Any] = {}

    def without_defaults(text: str) -> str:
        while line := _DEFAULT.match(text):
            try:
                defaults[line[1]] = ast.literal_eval(line[2])
            except (ValueError, SyntaxError):  # Someone has edited the line, so it is left to Jinja.
                break
            text = text[line.end() :]
        return text

    if templates is None:
        return None, defaults
    if isinstance(templates, str):
        return without_defaults(templates), defaults
    return {name: without_defaults(text) for name, text in templates.items()}, defaults
