"""Renders chat templates as transformers does, without importing it, and on a fixed date."""

import json
from collections.abc import Callable
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokassets.core.errors import RecipeError

Message = dict[str, Any]
Tools = list[Any] | None
Extent = tuple[int, int]

TODAY = datetime(2024, 7, 26)  # what Llama 3's templates print when they have no clock
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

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


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with a short cut for the look-up that templates make most."""

    _DICT_ATTRIBUTES = frozenset(dir(dict))

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and attribute not in self._DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)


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


def compile_template(source: str, what: str) -> jinja2.Template:
    extensions: list[Any] = [_Generation, loopcontrols]
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _tojson
    del environment.filters["random"], environment.globals["lipsum"]  # ids must be repeatable
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: TODAY.strftime(pattern)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise RecipeError(
            f"{what} is not valid Jinja at line {error.lineno}: {error.message} Mend it, and give "
            "the file as `chat_template`."
        ) from error


def prepared(messages: list[Message]) -> list[Message]:
    """Messages as a template gets them: no nulls, and reasoning under the names that it reads."""
    result = []
    for message in messages:
        if None in message.values():
            message = {key: value for key, value in message.items() if value is not None}
        for name in _REASONING_FIELDS:
            if name in message:
                message = {"thinking": message[name], **message, "reasoning_content": message[name]}
                break
        result.append(message)
    return result


class Renderer:
    """A tokenizer's templates, by name, with their variables."""

    def __init__(self, templates: dict[str, str], variables: dict[str, Any]) -> None:
        self._templates = {
            name: compile_template(source, "The chat template")
            for name, source in templates.items()
        }
        self.variables = variables
        self._context = {**self._templates["default"].globals, "documents": None, **variables}

    def render(self, messages: list[Message], tools: Tools, prompt: bool = False) -> str:
        """The text of `prepared` messages, with the generation prompt if `prompt`."""
        chunks: list[str] = []
        self._run(messages, tools, prompt, chunks)
        return "".join(chunks)

    def render_tagged(self, messages: list[Message], tools: Tools) -> tuple[str, list[Extent]]:
        """The text, and where its `generation` blocks lie; none if they cannot all be placed."""
        chunks: list[str] = []
        blocks: list[tuple[int, str]] = []
        token = _tracked.set((chunks, blocks))
        try:
            self._run(messages, tools, False, chunks)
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
            # Not `render`, which copies the globals for every chat; not `extend`, because a
            # `generation` block counts the chunks before it.
            for chunk in template.root_render_func(template.new_context(context, shared=True)):
                chunks.append(chunk)
        except Exception as error:  # a template is a program, and can fail in any way
            raise RefusedChat(
                f"the chat template rejects it ({error}). Mend the chat, give another "
                "`chat_template`, or set `on_bad_row: skip`"
            ) from error
