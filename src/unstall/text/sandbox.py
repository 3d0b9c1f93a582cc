"""The Jinja dialect that chat templates are written in. A template is untrusted, so it runs in Jinja's sandbox."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from unstall.core.errors import ArgumentError


def render(source: str, variables: Mapping[str, Any]) -> str:
    template = compile_template(source)
    try:
        return template.render(variables)
    except Exception as error:  # a template's expressions can raise whatever Python's can
        raise ArgumentError(f"The chat template rejected these messages: {error}") from error


@lru_cache(maxsize=16)
def compile_template(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    try:
        return environment.from_string(source)
    except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
        place = f" at line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
        raise ArgumentError(
            f"The chat template is not valid Jinja{place}: {error} Load the model with a correct chat_template=."
        ) from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes nothing in the text."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
