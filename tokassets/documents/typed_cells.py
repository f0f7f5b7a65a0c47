"""Gives a template the flag, number or list that a text spells, where it uses the field as one.

Every cell of a table is text, and to Jinja "False" is true and "['a']" is five characters.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jinja2 import nodes

from tokassets.sources.cells import bracketed_items, truth_of
from tokassets.sources.conditions import number_of
from tokassets.sources.fields import structure_in
from tokassets.sources.pieces import BadRow
from tokassets.tokenizers.chat.sandbox import through

_LIST_FILTERS = {
    *("first", "last", "length", "count", "list", "map", "random", "reverse", "sort", "unique"),
    *("select", "reject", "selectattr", "rejectattr", "batch", "items", "dictsort"),
}


def _as_structure(value: Any) -> Any:
    structure = structure_in(value) if isinstance(value, str) else None
    return value if structure is None else structure


def _as_list(value: Any) -> Any:
    if not isinstance(value := _as_structure(value), str):
        return value
    if (items := bracketed_items(value) if value else []) is None:
        raise BadRow(
            f"the template takes the text {value!r:.60} for a list; write `FIELD.split(',')` for "
            "its items, or `FIELD | list` for its characters"
        )
    return items


def _as_flag(value: Any) -> Any:
    truth = truth_of(value)
    return _as_structure(value) if truth is None else truth


def _as_number(value: Any) -> Any:
    number = number_of(value) if isinstance(value, str) else None
    return value if number is None else number


class FieldKey(NamedTuple):
    """A field's value, where it chooses an item."""

    value: Any

    def for_items_of(self, holder: Any) -> Any:
        if not isinstance(holder, str | list | tuple):
            return self.value if self.value in holder else _as_number(self.value)
        if (number := number_of(self.value)) is None or number % 1:
            return self.value
        if number < 0:
            raise BadRow(
                f"the template chooses an item by {self.value}, which counts from the end; if that "
                "marks a row with no label, leave those out with the source's `drop`"
            )
        return int(number)


def _as_key(value: Any) -> FieldKey:
    return FieldKey(value)


FILTERS: dict[str, Callable[[Any], Any]] = {
    one.__name__: one for one in (_as_structure, _as_list, _as_flag, _as_number, _as_key)
}


def give_types(tree: nodes.Template) -> bool:
    """Put a filter on each field that is used as other than text. Say whether there is one."""
    printed = [field for output in tree.find_all(nodes.Output) for field in _printed(output)]
    methods = [call.node for call in tree.find_all(nodes.Call)]
    uses = [
        (node, attribute, name)
        for node in tree.find_all(nodes.Node)
        if not any(node is method for method in methods)
        for attribute, name in _typed_uses(node)
        if _is_field(field := getattr(node, attribute))
        # A field that is printed is text: an answer may be "No", and a document JSON.
        if name not in ("_as_flag", "_as_structure") or field not in printed or _is_compared(node)
    ]
    for node, attribute, name in uses:
        setattr(node, attribute, through(name, getattr(node, attribute)))
    return bool(uses)


def _is_field(node: Any) -> bool:
    return isinstance(node, nodes.Name | nodes.Getattr | nodes.Getitem)


def _is_compared(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Compare | nodes.Test)


def _printed(node: nodes.Node) -> Iterator[nodes.Node]:
    """Yield the fields whose text may be printed, as it is or through a filter of texts."""
    if _is_field(node):
        yield node
    elif not (isinstance(node, nodes.Filter) and node.name in (*_LIST_FILTERS, "join")):
        for child in node.iter_child_nodes(exclude=("test",)):
            yield from _printed(child)


def _typed_uses(node: nodes.Node) -> Iterator[tuple[str, str]]:
    """Yield the attributes of a node that are no texts to it, each with the filter for that."""
    if isinstance(node, nodes.If | nodes.CondExpr):
        yield "test", "_as_flag"
    elif isinstance(node, nodes.Not):
        yield "node", "_as_flag"
    elif isinstance(node, nodes.And | nodes.Or):
        yield from (("left", "_as_flag"), ("right", "_as_flag"))
    elif isinstance(node, nodes.Test) and node.name in ("true", "false"):
        yield "node", "_as_flag"
    elif isinstance(node, nodes.Compare):
        other = node.ops[0].expr
        constants = other.items if isinstance(other, nodes.List | nodes.Tuple) else [other]
        types = {type(one.value) if isinstance(one, nodes.Const) else None for one in constants}
        if types == {bool} or (types and types <= {int, float}):
            yield "expr", "_as_flag" if types == {bool} else "_as_number"
    elif isinstance(node, nodes.For):
        yield "iter", "_as_list"
    elif isinstance(node, nodes.Filter) and node.name in (*_LIST_FILTERS, "join"):
        yield "node", "_as_list" if node.name == "join" else "_as_structure"
    elif isinstance(node, nodes.Getattr):
        yield "node", "_as_structure"
    elif isinstance(node, nodes.Getitem) and not isinstance(node.arg, nodes.Slice):
        yield from (("node", "_as_structure"), ("arg", "_as_key"))
