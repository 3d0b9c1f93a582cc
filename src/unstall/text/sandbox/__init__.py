"""The Jinja dialect of chat templates. A template is untrusted, so it runs in a sandbox, on a budget."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Environment, Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from unstall.core.errors import ArgumentError, CheckpointError
from unstall.text.sandbox.budget import BUDGET, Budget, refuse
from unstall.text.sandbox.guards import GuardedEnvironment

MAX_TEMPLATE_CHARACTERS = 2**19
# At each branch Jinja's compiler goes over every variable.
_MOST_VARIABLES_TIMES_BRANCHES = 4_000_000


def render(source: str, variables: Mapping[str, Any]) -> str:
    template = compile_template(source)
    budget = Budget(variables)
    token = BUDGET.set(budget)
    try:
        text = template.render(variables)
    except CheckpointError:
        raise
    except RecursionError:
        refuse("nests calls or values too deeply")
    except Exception as error:  # a template's expressions can raise whatever Python's can
        raise ArgumentError(f"The chat template rejected these messages: {error!s:.1000}") from error
    finally:
        BUDGET.reset(token)
    if len(text) > budget.most_output + len(source):
        refuse(f"wrote {len(text):,} characters, past its limit of {budget.most_output:,} for these messages")
    return text


@lru_cache(maxsize=16)
def compile_template(source: str) -> Template:
    environment = GuardedEnvironment(
        {"tojson": _to_json}, trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.globals.update(raise_exception=_raise, strftime_now=_now)
    try:
        return environment.from_string(environment.guard(_parse(environment, source)))
    except (TemplateSyntaxError, SyntaxError, RecursionError, MemoryError, ValueError) as error:
        place = f" at line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
        raise ArgumentError(
            f"The chat template is not valid Jinja{place}: {error} Load the model with a correct chat_template=."
        ) from error


@lru_cache(maxsize=16)
def literal_texts(source: str) -> tuple[str, ...]:
    """The texts that the template itself holds, as opposed to those that it is given."""
    tree = _parse(compile_template(source).environment, source)
    constants = (node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))
    return (*(node.data for node in tree.find_all(nodes.TemplateData)), *constants)


def _parse(environment: Environment, source: str) -> nodes.Template:
    if len(source) > MAX_TEMPLATE_CHARACTERS:
        refuse(f"has {len(source):,} characters, past the limit of {MAX_TEMPLATE_CHARACTERS:,}")
    tree = environment.parse(source)
    found = list(tree.find_all((nodes.Name, nodes.Macro, nodes.If, nodes.Block, nodes.Include, nodes.Import)))
    variables = {node.name for node in found if isinstance(node, nodes.Name | nodes.Macro)}
    branches = sum(not isinstance(node, nodes.Name) for node in found)
    if len(variables) * branches > _MOST_VARIABLES_TIMES_BRANCHES:
        refuse(f"has {len(variables):,} variables and {branches:,} branches, too many to compile")
    return tree


def _now(pattern: str) -> str:
    BUDGET.get().reserve(1024 * len(pattern))  # the most that `strftime` will allocate
    return datetime.now().strftime(pattern)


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
