"""Between NumPy and Arrow by their buffers, since pyarrow's own conversions import pandas."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def to_arrow(values: NDArray[Any]) -> Any:
    import pyarrow as pa

    buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def to_numpy(numbers: Any) -> NDArray[Any]:
    """Return an Arrow array, or a column, of numbers with no nulls."""
    if hasattr(numbers, "chunks"):
        numbers = numbers.chunk(0) if numbers.num_chunks == 1 else numbers.combine_chunks()
    name = str(numbers.type)
    dtype = np.dtype({"double": "float64", "float": "float32"}.get(name, name))
    content = numbers.buffers()[1] or b""
    return np.frombuffer(content, dtype, len(numbers), numbers.offset * dtype.itemsize)


def offsets_of(sizes: Sequence[int]) -> NDArray[np.int64]:
    return np.cumsum([0, *sizes], dtype=np.int64)


def bytes_between(offsets: NDArray[np.int64], content: Any) -> Any:
    """Return the Arrow array of the byte strings `content[offsets[n] : offsets[n + 1]]`."""
    import pyarrow as pa

    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(content)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def texts_of(items: Sequence[bytes]) -> Any:
    return bytes_between(offsets_of([*map(len, items)]), b"".join(items))


def table_from(metadata: dict[str, bytes] | None = None, **columns: Any) -> Any:
    """Return a table of NumPy arrays of numbers, and Arrow arrays."""
    import pyarrow as pa

    arrays = [to_arrow(c) if isinstance(c, np.ndarray) else c for c in columns.values()]
    return pa.Table.from_arrays(arrays, names=[*columns], metadata=metadata)


def is_id_list(kind: Any) -> bool:
    """Say whether an Arrow type is a list of integers."""
    import pyarrow as pa

    return hasattr(kind, "value_field") and pa.types.is_integer(kind.value_type)
