"""The `chat_template` key: a template's file, or a model that has one."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, ValidationInfo

from pipeline.config.values import base_folder, resolve_reference
from pipeline.core.text import read_text

_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt")


def is_template(value: str) -> bool:
    """Whether this is a template's own text, and not a name."""
    return "{%" in value or "{{" in value


def _inline_file(value: str, info: ValidationInfo) -> str:
    """A file is replaced by its text, so that the recipe depends on its contents and not on its path."""
    if not is_template(value):
        path = base_folder(info) / Path(value).expanduser()
        if not path.is_file() and not value.endswith(_SUFFIXES):
            return resolve_reference(value, info)
        if not path.is_file():
            raise ValueError(f"there is no such file: {path}")
        value = read_text(path).replace("\r\n", "\n")
        if not is_template(value):
            raise ValueError(f"{path} is not a Jinja template")
    _check_syntax(value)
    return value


def _check_syntax(template: str) -> None:
    from jinja2 import Environment, TemplateSyntaxError

    # transformers has a tag of its own for the assistant's text, which is a block as `filter` is.
    plain = re.sub(r"({%[-+]?\s*(?:end)?)generation\b", r"\1filter", template)
    plain = re.sub(r"({%[-+]?\s*filter)(\s*[-+]?%})", r"\1 string\2", plain)
    try:
        Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except TemplateSyntaxError as error:
        raise ValueError(f"the template has a mistake in line {error.lineno}: {error.message}") from None


ChatTemplateSource = Annotated[str, Field(min_length=1), AfterValidator(_inline_file)]
