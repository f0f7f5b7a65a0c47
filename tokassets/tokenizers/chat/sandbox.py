"""Jinja's sandbox, with limits on what one rendering of a template may take."""

import sys
import threading
from collections.abc import Iterable, Sized
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_STEPS = 1_000_000  # items of loops
_STEPS_A_CALL = 16  # of a macro
MAX_CHARACTERS = 1 << 27  # twice what the longest row is meant to hold
_MAX_BITS = 1 << 12

_rendering = threading.local()


class TemplateLimit(Exception):
    """The template is at fault and not the row, so skipping rows cannot help."""


def _too_large() -> TemplateLimit:
    return TemplateLimit(f"makes more than {MAX_CHARACTERS:,} characters or items of one row")


def _counted(items: Iterable[Any]) -> Iterable[Any]:
    items = items if isinstance(items, Sized) else list(items)
    _rendering.steps -= len(items)
    if _rendering.steps < 0:
        raise TemplateLimit("takes too many steps for one row, in loops or macros")
    return items


def _bounded(value: Any) -> Any:
    if type(value) is str:
        if len(value) > MAX_CHARACTERS:
            raise _too_large()
    elif type(value) in (list, tuple) and sys.getsizeof(value) > MAX_CHARACTERS:
        raise _too_large()
    return value


def through(name: str, value: nodes.Node) -> nodes.Expr:
    """Return the expression `value | name`."""
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))
    _DICT_ATTRIBUTES = frozenset(dir(dict))

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # A filter that takes the context is never run while compiling.
        self.filters["_counted"] = jinja2.pass_context(lambda _, items: _counted(items))
        self.filters["_bounded"] = _bounded
        del self.filters["random"], self.globals["lipsum"]  # ids must be repeatable

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Look up an attribute, by a short cut for the look-ups that templates make most."""
        if type(obj) is dict and attribute in obj and attribute not in self._DICT_ATTRIBUTES:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in ("first", "last", "index", "index0"):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "*":
            for items, times in ((left, right), (right, left)):
                if isinstance(items, str | list | tuple) and isinstance(times, int):
                    width = 1 if isinstance(items, str) else 8
                    if len(items) * times * width > MAX_CHARACTERS:
                        raise _too_large()
        if operator != "%" and isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            if (bits + right.bit_length() if operator == "*" else (bits - 1) * right) > _MAX_BITS:
                raise TemplateLimit(f"makes a number of more than {_MAX_BITS:,} bits")
        return super().call_binop(context, operator, left, right)

    def limited(self, tree: nodes.Template) -> jinja2.Template:
        """Compile a parsed template, for `run`."""
        for node in list(tree.find_all((nodes.For, nodes.Assign, nodes.Macro))):
            if isinstance(node, nodes.For):
                node.iter = through("_counted", node.iter)
            elif isinstance(node, nodes.Assign):
                if not isinstance(node.node, nodes.Const | nodes.Getattr | nodes.Getitem):
                    node.node = through("_bounded", node.node)
            elif isinstance(node, nodes.Macro):
                step = through("_counted", nodes.Const("." * _STEPS_A_CALL, lineno=node.lineno))
                node.body.insert(0, nodes.ExprStmt(step, lineno=node.lineno))
        return self.from_string(tree.set_environment(self))  # type: ignore[arg-type]


def run(
    template: jinja2.Template, variables: dict[str, Any], chunks: list[str], extra_steps: int = 0
) -> None:
    """Append the output to `chunks` as it is made. `variables` must hold the globals too."""
    _rendering.steps, size = MAX_STEPS + extra_steps, 0
    try:
        for chunk in template.root_render_func(template.new_context(variables, shared=True)):
            chunks.append(chunk)
            if (size := size + len(chunk)) > MAX_CHARACTERS:
                raise _too_large()
    except MemoryError:
        raise _too_large() from None
