"""Arrow rows to the batch that ``fn`` takes, and its result back to plain Arrow."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from rowmark._errors import SchemaError
from rowmark._schema import has_unknown, widen

FORMATS = ("numpy", "pandas", "pyarrow")


def to_batch(rows: pa.Table, batch_format: str) -> Any:
    if batch_format == "pyarrow":
        return rows
    if batch_format == "numpy":
        return {
            name: _to_numpy(column)
            for name, column in zip(rows.column_names, rows.columns, strict=True)
        }
    nested = [f.name for f in rows.schema if f.type.num_fields or _is_extension(f.type)]
    frame = rows.drop_columns(nested).to_pandas(integer_object_nulls=True, ignore_metadata=True)
    for name in nested:
        frame.insert(rows.column_names.index(name), name, _objects(_to_numpy(rows[name])))
    return frame


def _is_extension(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.BaseExtensionType)


def _objects(values: Any) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def _to_numpy(column: Any) -> np.ndarray:
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    kind = column.type
    if isinstance(kind, pa.FixedShapeTensorType):
        return np.asarray(column.to_numpy_ndarray())
    if pa.types.is_dictionary(kind):
        return _to_numpy(column.dictionary_decode())
    if pa.types.is_fixed_size_list(kind) and not column.null_count:
        values = _to_numpy(column.flatten())
        return values.reshape(len(column), kind.list_size, *values.shape[1:])
    # NumPy has no null integer. Floats would round the large ones, so these stay Python objects.
    plain = column.flatten() if pa.types.is_list(kind) or pa.types.is_large_list(kind) else column
    lossy = plain is not column and (plain.null_count or pa.types.is_temporal(plain.type))
    if lossy or plain.type.num_fields or (plain.null_count and pa.types.is_integer(plain.type)):
        return _objects(column.to_pylist())
    return np.asarray(column.to_numpy(zero_copy_only=False))


def to_table(result: Any, rows: pa.Table) -> pa.Table:
    """Convert what ``fn`` returned for ``rows``."""
    pandas = sys.modules.get("pandas")
    if isinstance(result, pa.Table | pa.RecordBatch):
        columns = list(zip(result.column_names, result.columns, strict=True))
    elif isinstance(result, Mapping):
        columns = list(result.items())
    elif pandas and isinstance(result, pandas.DataFrame):
        named = [name for name in result.index.names if name is not None and name not in result]
        columns = list((result.reset_index(named) if named else result).items())
    else:
        raise SchemaError(
            f"fn returned {type(result).__name__}. Return a dict of arrays, a pandas DataFrame or "
            "an Arrow table. To drop every row of a batch, return {}."
        )
    names, arrays, inputs = [str(name) for name, _ in columns], [], rows.column_names
    if len(set(names)) < len(names):
        raise SchemaError(f"fn returned a column name twice, in {names}. Rename one.")
    for name, values in columns:
        try:
            arrays.append(_to_arrow(values, rows[name] if name in inputs else None))
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise SchemaError(
                f"Can't store column {name!r} of fn's result: {error}. Return one value of one "
                "type for each row, in a list or an array."
            ) from None
    if len(set(map(len, arrays))) > 1:
        lengths = dict(zip(names, map(len, arrays), strict=True))
        raise SchemaError(f"fn returned columns of unequal length, {lengths}. Make them equal.")
    return pa.Table.from_arrays(arrays, names)


def _to_arrow(values: Any, source: pa.ChunkedArray | None) -> Any:
    """Convert one column. ``source``, the input of the same name, supplies what NumPy forgets."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        if pa.types.is_dictionary(values.type):
            return values.cast(values.type.value_type)
        if not _is_extension(values.type) or not values.type.storage_type.num_fields:
            # Arrow wraps NumPy's memory, where a model may write its next result. So copy.
            return pa.concat_arrays(getattr(values, "chunks", [values]) or [pa.nulls(0)])
        values = _to_numpy(values)  # A tensor type, which readers without Ray can't open.
    single = isinstance(values, str | bytes | Mapping) or getattr(values, "ndim", 1) == 0
    if single or not hasattr(values, "__len__"):
        raise TypeError(f"it is a single {type(values).__name__}")
    nan_is_null = source is not None and source.null_count > 0
    if hasattr(values, "iloc"):  # A pandas Series.
        if values.dtype != object:
            return _to_arrow(
                pa.array(values, from_pandas=nan_is_null or values.dtype.kind != "f"), None
            )
        values, nan_is_null = values.to_numpy(), True
    elif not isinstance(values, list | tuple):
        values = np.asanyarray(values)
    if isinstance(values, np.ndarray) and values.dtype.kind not in "OSU":
        return _from_numpy(values, source, nan_is_null)
    if getattr(values, "ndim", 1) > 1:
        return _nest(_to_arrow(values.ravel(), None), values.shape)
    if _are_embeddings(values) and (source is None or not pa.types.is_list(source.type)):
        return _from_numpy(np.stack(list(values)), None, nan_is_null=False)
    return _from_objects(list(values), source, nan_is_null)


def _are_embeddings(values: Any) -> bool:
    """Spot float vectors of one length. Lists of tokens only share a length by chance."""
    first = values[0] if len(values) else None
    return (
        isinstance(first, np.ndarray)
        and first.size > 0
        and (first.dtype.kind == "f" or first.ndim > 1)
        and all(getattr(value, "shape", None) == first.shape for value in values)
    )


def _from_numpy(values: np.ndarray, source: pa.ChunkedArray | None, nan_is_null: bool) -> Any:
    array = pa.array(values.flatten(), from_pandas=nan_is_null)  # Also a copy.
    if source is not None and pa.types.is_timestamp(source.type) and values.dtype.kind == "M":
        array = array.cast(pa.timestamp(getattr(array.type, "unit", "s"), source.type.tz))
    return _nest(array, values.shape)


def _nest(array: pa.Array, shape: tuple[int, ...]) -> pa.Array:
    if not shape[0]:
        return pa.nulls(0)
    for size in reversed(shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _from_objects(values: list[Any], source: pa.ChunkedArray | None, nan_is_null: bool) -> Any:
    if values and isinstance(values[0], np.ndarray) and values[0].ndim > 1:
        values = [value if value is None else list(map(list, value)) for value in values]
    if source is not None and source.type.num_fields:
        with suppress(pa.ArrowException, TypeError, ValueError, OverflowError):
            array = pa.array(values, source.type)
            if array.to_pylist() == values:
                return array
    try:
        array = pa.array(values, from_pandas=nan_is_null)
    except OverflowError:
        return pa.array(values, pa.uint64())
    if source is not None and (has_unknown(array.type) or pa.types.is_decimal(array.type)):
        with suppress(pa.ArrowException):
            kinds = (pa.schema([("column", kind)]) for kind in (source.type, array.type))
            return pa.array(values, widen(*kinds).field(0).type, from_pandas=nan_is_null)
    return array
