"""The `chat_template` key: a template's file, or a model that has one."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, ValidationInfo

from pipeline.config.values import base_folder, resolve_reference
from pipeline.io.text import read_text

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
    from jinja2 import Environment, TemplateSyntaxError, ext, nodes
    from jinja2.parser import Parser

    class Generation(ext.Extension):
        """transformers' own tag for the assistant's text."""

        tags = {"generation"}  # noqa: RUF012  Jinja declares it as a set.

        def parse(self, parser: Parser) -> list[nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    try:
        Environment(extensions=[Generation, ext.loopcontrols]).parse(template)
    except TemplateSyntaxError as error:
        raise ValueError(f"the template has a mistake in line {error.lineno}: {error.message}") from None


ChatTemplateSource = Annotated[str, Field(min_length=1), AfterValidator(_inline_file)]
