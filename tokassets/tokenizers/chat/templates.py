"""Renders chat templates as transformers does, without importing it, and on a fixed date."""

import copy
import json
from collections.abc import Callable
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn, Self

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.utils import Namespace

from tokassets.base.errors import RecipeError
from tokassets.tokenizers.chat.messages import REASONING_KEYS, Message, Tools
from tokassets.tokenizers.chat.sandbox import Sandbox, TemplateLimit, run

Extent = tuple[int, int]

TODAY = datetime(2024, 7, 26)  # what Llama 3's templates print when they have no clock
_STEPS_A_PAIR = 4  # of turns: some templates look at every other turn for each

# The output so far, and each `generation` block with the number of output chunks before it.
_Output = tuple[list[str], list[tuple[int, str]]]
_tracked: ContextVar[_Output | None] = ContextVar("tracked", default=None)


class RefusedChat(Exception):
    """One chat cannot be rendered, or its mask would be a guess. The message has the remedy."""


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_record"), [], [], body).set_lineno(line)

    def _record(self, caller: Callable[[], str]) -> str:
        text = caller()
        if tracked := _tracked.get():
            chunks, blocks = tracked
            blocks.append((len(chunks), text))
        return text


class _Dict:
    """What a template may do with `dict`, which is not to hold the class itself."""

    __call__: Any = staticmethod(dict)
    fromkeys = staticmethod(dict.fromkeys)


class _GuardedNamespace(Namespace):
    def __init__(self, /, *pairs: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.TemplateError(f"a namespace may have no name that starts with _: {name}")
        super().__setitem__(name, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _environment() -> Sandbox:
    extensions: list[Any] = [_Generation, loopcontrols]
    environment = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _tojson
    environment.globals.update(
        dict=_Dict(), namespace=_GuardedNamespace, raise_exception=_raise_exception
    )
    environment.globals["strftime_now"] = lambda pattern: TODAY.strftime(pattern)
    return environment


def compile_template(source: str, what: str) -> jinja2.Template:
    environment = _environment()
    try:
        return environment.limited(environment.parse(source))
    except jinja2.TemplateSyntaxError as error:
        raise RecipeError(
            f"{what} is not valid Jinja at line {error.lineno}: {error.message} Mend it, and give "
            "the file as `chat_template`."
        ) from error


def prepared(messages: list[Message]) -> list[Message]:
    """Return messages as a template gets them: no nulls, and reasoning under the names it reads."""
    result = []
    for message in messages:
        if None in message.values():
            message = {key: value for key, value in message.items() if value is not None}
        for name in REASONING_KEYS:
            if name in message:
                message = {"thinking": message[name], **message, "reasoning_content": message[name]}
                break
        result.append(message)
    return result


@lru_cache(maxsize=8)
def _variables_of(source: str) -> set[str]:
    return meta.find_undeclared_variables(_environment().parse(source))


class Renderer:
    """A tokenizer's templates, by name, with their variables."""

    def __init__(self, templates: dict[str, str], variables: dict[str, Any]) -> None:
        self._templates = {
            name: compile_template(source, "The chat template")
            for name, source in templates.items()
        }
        self._sources = list(templates.values())
        self.variables = variables
        self._context = {**self._templates["default"].globals, "documents": None, **variables}

    def with_variables(self, variables: dict[str, Any]) -> Self:
        other = copy.copy(self)
        other.variables, other._context = self.variables | variables, self._context | variables
        return other

    def reads(self, variable: str) -> bool:
        return any(variable in _variables_of(source) for source in self._sources)

    def render(self, messages: list[Message], tools: Tools, prompt: bool = False) -> str:
        """Return the text of `prepared` messages, with the generation prompt if `prompt`."""
        chunks: list[str] = []
        self._run(messages, tools, prompt, chunks)
        return "".join(chunks)

    def render_tagged(
        self, messages: list[Message], tools: Tools, prompt: bool = False
    ) -> tuple[str, list[Extent]]:
        """Return the text, and where its `generation` blocks lie; none if they cannot all be
        placed.
        """
        chunks: list[str] = []
        blocks: list[tuple[int, str]] = []
        token = _tracked.set((chunks, blocks))
        try:
            self._run(messages, tools, prompt, chunks)
        finally:
            _tracked.reset(token)
        spans: list[Extent] = []
        start = counted = 0
        for place, block in blocks:
            if chunks[place : place + 1] != [block] or (spans and place == counted):
                return "".join(chunks), []  # it was captured by a macro or a variable
            start += sum(map(len, chunks[counted:place]))
            counted = place
            spans.append((start, start + len(block)))
        return "".join(chunks), spans

    def _run(self, messages: list[Message], tools: Tools, prompt: bool, chunks: list[str]) -> None:
        name = "tool_use" if tools is not None and "tool_use" in self._templates else "default"
        template = self._templates[name]
        context = {**self._context, "messages": messages, "add_generation_prompt": prompt}
        if tools is not None or "tools" not in context:
            context["tools"] = tools
        try:
            run(template, context, chunks, _STEPS_A_PAIR * len(messages) ** 2)
        except TemplateLimit:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise RefusedChat(
                f"the chat template rejects it ({error}). Mend the chat or give another "
                "`chat_template`"
            ) from error
