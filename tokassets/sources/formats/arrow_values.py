"""The rows of an Arrow batch, with the values that were written to it."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from tokassets.base.arrow import is_id_list, to_numpy
from tokassets.documents.id_rows import ATTENTION, IdRows
from tokassets.sources import decoding
from tokassets.sources.fields import decoded
from tokassets.sources.pieces import BadRow, RawRow

Decoder = Callable[[Any], Any]


def records_of(batch: Any, replaces_bad_text: bool = False) -> Iterator[RawRow]:
    """Yield each row as a dict, or as a `BadRow` if one of its values cannot be read."""
    if not batch.num_columns:
        yield from ((None, {}) for _ in range(batch.num_rows))
        return
    try:
        if batch.nbytes > decoding.MAX_ROW_BYTES:
            raise ValueError(decoding.TOO_LONG)
        records = batch.to_pylist(maps_as_pydicts="strict")
        if decode := decoder_of(pa.struct(batch.schema)):
            records = list(map(decode, records))
    except (ValueError, OverflowError, KeyError, RecursionError) as error:
        if batch.num_rows > 1:
            for row in range(batch.num_rows):
                yield from records_of(batch.slice(row, 1), replaces_bad_text)
            return
        if replaces_bad_text and isinstance(error, UnicodeDecodeError):
            columns = zip(batch.schema.names, batch.columns, strict=True)
            yield None, {name: _with_replacements(column[0]) for name, column in columns}
            return
        reason = str(error)
        if isinstance(error, UnicodeDecodeError):
            reason = "a string is not valid UTF-8"
        elif isinstance(error, json.JSONDecodeError | RecursionError):
            reason = f"a value of the type arrow.json is not valid JSON ({error})"
        records = [BadRow(reason)]
    for record in records:
        yield None, record


def _with_replacements(scalar: Any) -> Any:
    """Return a value with U+FFFD for the bytes of its strings that are not UTF-8."""
    with suppress(UnicodeDecodeError):
        value = scalar.as_py(maps_as_pydicts="lossy")
        decode = decoder_of(scalar.type)
        return decode(value) if decode else value
    if isinstance(scalar, pa.StructScalar):
        return {name: _with_replacements(scalar[name]) for name in scalar}
    if isinstance(scalar, pa.MapScalar):
        return {_with_replacements(pair[0]): _with_replacements(pair[1]) for pair in scalar.values}
    if isinstance(scalar, pa.ListScalar):
        return [*map(_with_replacements, scalar.values)]
    if isinstance(scalar, pa.DictionaryScalar | pa.ExtensionScalar):
        return _with_replacements(scalar.value)
    return scalar.as_buffer().to_pybytes().decode(errors="replace")


def id_records_of(batch: Any, run_field: str | None) -> Iterator[RawRow]:
    """Yield rows as `records_of` does, but with lists of integers as arrays, at no cost for each
    id.
    """
    arrays = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        is_full = is_id_list(column.type) and not column.null_count
        if is_full and not (flat := _flat(column))[0].null_count:
            arrays[name] = IdRows(to_numpy(flat[0]), flat[1])
    is_run = run_field in arrays and batch.schema.names == [*arrays]
    if run_field and is_run and _are_plain(arrays, run_field):
        yield from ([(None, arrays[run_field])] if batch.num_rows else [])
        return
    listed = {name: list(rows) for name, rows in arrays.items()}
    for place, (line, record) in enumerate(records_of(batch.drop_columns([*arrays]))):
        if isinstance(record, dict):
            for name, rows in listed.items():
                record[name] = rows[place]
        yield line, record


def _are_plain(arrays: dict[str, IdRows], field: str) -> bool:
    """Say whether no row is empty, and all that is beside the ids is a mask that shows no
    padding.
    """
    rows = arrays[field]
    return bool(rows.lengths.all()) and all(
        name == ATTENTION and np.array_equal(other.edges, rows.edges) and other.ids.all()
        for name, other in arrays.items()
        if name != field
    )


def _flat(lists: Any) -> tuple[Any, Any]:
    """Return the lists' values and edges. The usual kinds need no import of `pyarrow.compute`."""
    if pa.types.is_list(lists.type) or pa.types.is_large_list(lists.type):
        return lists.values, to_numpy(lists.offsets)
    return lists.flatten(), np.append(0, np.cumsum(to_numpy(lists.value_lengths())))


def decoder_of(kind: Any) -> Decoder | None:
    """Return what `to_pylist` leaves undone for a value of this type, at any depth; None if
    nothing.
    """
    decode: Decoder
    if getattr(kind, "extension_name", None) == "arrow.json":
        decode = decoded
    elif pa.types.is_float32(kind) or pa.types.is_float16(kind):
        decode = partial(_as_written, np.dtype(f"float{kind.bit_width}").type)
    elif pa.types.is_struct(kind):
        if not (fields := {f.name: decoder for f in kind if (decoder := decoder_of(f.type))}):
            return None
        decode = partial(_decoded_fields, fields)
    elif pa.types.is_map(kind):
        if not (item := decoder_of(kind.item_type)):
            return None
        decode = partial(_decoded_items, item)
    elif pa.types.is_dictionary(kind):
        return decoder_of(kind.value_type)
    elif hasattr(kind, "value_field") and (item := decoder_of(kind.value_type)):
        decode = partial(_decoded_items, item)
    else:
        return None
    return lambda value: None if value is None else decode(value)


def _as_written(narrow: Any, number: float) -> float:
    """Return a narrow float as it was written.

    0.7 as a float32 widens to 0.699999988, which a bound of 0.7 would leave out.
    """
    return float(str(narrow(number)))


def _decoded_items(decode: Decoder, items: list[Any] | dict[Any, Any]) -> Any:
    if isinstance(items, dict):
        return {key: decode(value) for key, value in items.items()}
    return list(map(decode, items))


def _decoded_fields(decoders: dict[str, Decoder], record: dict[str, Any]) -> dict[str, Any]:
    return record | {name: decode(record[name]) for name, decode in decoders.items()}
