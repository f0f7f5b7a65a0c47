"""Jinja templates over a row. Only text and numbers are printed, never Python's repr."""

import re
from collections.abc import Iterable, Iterator, Mapping, MappingView, Sequence
from typing import Any

import jinja2
from jinja2 import meta, nodes

from tokassets.base.errors import RecipeError
from tokassets.base.randomness import derive_seed
from tokassets.documents.typed_cells import FILTERS, FieldKey, give_types
from tokassets.sources.pieces import BadRow, BadTemplate, Dropped
from tokassets.tokenizers.chat.sandbox import Sandbox, TemplateLimit, run, through

# Each makes text of whatever it is given. `string` does too, and is how to ask for that.
_TEXT_FILTERS = {
    *("capitalize", "center", "e", "escape", "lower", "replace"),
    *("safe", "striptags", "title", "trim", "upper"),
}


class _RowSandbox(Sandbox):
    intercepted_binops = Sandbox.intercepted_binops | {"%"}

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Look up an attribute.

        A row's `items` or `values` is its field, not the method of a dict.
        """
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        is_field = isinstance(argument, FieldKey)
        return super().getitem(obj, argument.for_items_of(obj) if is_field else argument)


class Template:
    """An undefined field is an error; a null one drops the row.

    The same row always gives the same text.
    """

    def __init__(self, text: str, source: str, *, nulls_are_empty: bool = False) -> None:
        self._text, self._nulls_are_empty = text, nulls_are_empty
        sandbox = _RowSandbox(
            undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=self._printable
        )
        # It takes the context so that Jinja does not draw once, as it compiles.
        sandbox.filters["random"] = jinja2.pass_context(lambda _, items: self._choose(items))
        sandbox.filters["_printable"] = self._printable
        sandbox.binop_table["%"] = self._formatted
        sandbox.filters["_each_printable"] = self._each_printable
        sandbox.filters.update(FILTERS)
        try:
            typed = sandbox.parse(text)
            self.reads_types = give_types(typed)
            self._template = sandbox.limited(_guarded(typed))
        except jinja2.TemplateError as error:
            raise RecipeError(
                f"Source {source!r}: the template {text!r} is not valid Jinja ({error}). Mend it."
            ) from None
        self._globals = dict(self._template.globals)
        # With no globals, a field named `range` or `dict` is found too.
        sandbox.globals.clear()
        tree = sandbox.parse(text)
        _require_line_breaks(tree, text, source)
        self.fields = sorted(meta.find_undeclared_variables(tree))
        filters = {node.name for node in tree.find_all(nodes.Filter)}
        names = {node.value for node in tree.find_all(nodes.Const)} if "map" in filters else ()
        self.draws_at_random = "random" in {*filters, *names} or "lipsum" in self.fields

    def render(self, record: dict[str, Any], content_fields: Sequence[str]) -> str:
        self._row = [record.get(name) for name in content_fields]
        self._draws = 0
        # NaN is what pandas writes for a null, and unlike a null it is true.
        row = {name: record[name] for name in self.fields if name in record}
        row |= {name: None for name, value in row.items() if value != value}
        chunks: list[str] = []
        try:
            run(self._template, self._globals | row, chunks)
        except (Dropped, BadRow):
            raise
        except TemplateLimit as limit:
            raise BadTemplate(f"the template {limit}") from None
        except Exception as error:  # a template is the user's code
            fields = ", ".join(map(str, list(record)[:40])) or "none of its fields"
            raise BadRow(f"the template failed ({error}); the row has {fields}") from None
        return "".join(chunks)

    def _printable(self, value: Any) -> Any:
        if type(value) is str or jinja2.is_undefined(value):
            return value
        if value is None or value != value:
            if self._nulls_are_empty:
                return ""
            raise Dropped("null")  # rather than train on the word "None"
        if isinstance(value, bytes):
            return value.decode()
        if isinstance(value, list | tuple | set | Mapping | MappingView):
            raise BadRow(
                f"the template prints a list or an object, {value!r:.60}; add `| join` or "
                "`| tojson`, or for turns name the fields in `chat:`"
            )
        if isinstance(value, Iterator) or callable(value):
            raise TypeError("it prints a function or a generator; call it, or add `| join`")
        return value

    def _each_printable(self, items: Iterable[Any]) -> Any:
        return items if isinstance(items, str) else [self._printable(item) for item in items]

    def _formatted(self, pattern: Any, values: Any) -> Any:
        """Return `pattern % values`, where an object may give the values by name."""
        if isinstance(pattern, str) and not (isinstance(values, Mapping) and "%(" in pattern):
            values = tuple(self._each_printable(values if type(values) is tuple else [values]))
        return pattern % values

    def _choose(self, items: Sequence[Any]) -> Any:
        """Choose as Jinja's `random` does, but as a function of the row's content."""
        self._draws += 1
        return items[derive_seed(self._text, ascii(self._row), self._draws) % len(items)]


def _require_line_breaks(tree: nodes.Template, text: str, source: str) -> None:
    """Refuse a `\\n` that YAML has left as it was typed. One of LaTeX's goes on in lower case."""
    pattern = r"(?<!\\)\\n" + ("(?![a-z])" if "\n" in text else "")
    if any(re.search(pattern, node.data) for node in tree.find_all(nodes.TemplateData)):
        raise RecipeError(
            f"Source {source!r}: its template would print a backslash and an n. For a line break, "
            "put the template in double quotes. For those two characters, write `{{ '\\\\n' }}`."
        )


def _guarded(tree: nodes.Template) -> nodes.Template:
    """Check values where an expression makes text of them, as `finalize` does where it prints."""

    def each(values: list[nodes.Expr]) -> list[nodes.Expr]:
        return [through("_printable", value) for value in values]

    def arguments(call: Any) -> None:
        call.args = each(call.args)
        for keyword in call.kwargs:
            keyword.value = through("_printable", keyword.value)

    for node in list(_printing(tree)):
        if isinstance(node, nodes.Concat):
            node.nodes = each(node.nodes)
        elif isinstance(node, nodes.Call):
            if isinstance(node.node, nodes.Getattr) and node.node.attr == "format":
                arguments(node)
        elif isinstance(node, nodes.Filter) and node.node is not None:
            if node.name in _TEXT_FILTERS:
                node.node = through("_printable", node.node)
            if node.name in ("format", "replace"):
                arguments(node)
            elif node.name == "join" and len(node.args) < 2 and not _joins_attribute(node):
                node.node = through("_each_printable", node.node)
    return tree


def _printing(node: nodes.Node) -> Iterator[nodes.Node]:
    """Yield the nodes below `node`, but for those of a condition, which prints nothing."""
    if not isinstance(node, nodes.Compare | nodes.Test):
        yield node
        for child in node.iter_child_nodes(exclude=("test",)):
            yield from _printing(child)


def _joins_attribute(join: nodes.Filter) -> bool:
    return any(str(keyword.key) == "attribute" for keyword in join.kwargs)
