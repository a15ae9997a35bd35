"""Sandboxed Jinja, for chat templates as transformers runs them, and for recipes."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from budwood.errors import RequestError, first_line
from budwood.text.literal import unmarked


class _GenerationBlock(Extension):
    """`{% generation %}` marks an assistant's text for training. Its body is rendered as it is."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


CHAT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationBlock]
)
CHAT.filters["tojson"] = _to_json
CHAT.globals.update(raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form))
RECIPE = CHAT.overlay(keep_trailing_newline=True, undefined=jinja2.StrictUndefined)


@lru_cache(256)
def _compile(environment: jinja2.Environment, source: str) -> jinja2.Template:
    return environment.from_string(source)


def render(environment: jinja2.Environment, source: str, values: Mapping[str, Any]) -> str:
    try:
        return _compile(environment, source).render(values)
    except Exception as error:  # a template can raise whatever its expressions can
        cause = f"{unmarked(first_line(error)):.300}"
        if environment is CHAT:
            raise RequestError(f"The chat template refuses this input: {cause}", "messages") from error
        raise RequestError(f"The recipe's template refuses this input: {cause}", "inputs") from error
