"""Carry what Arrow knows through NumPy, which has no null float and no time zone.

A null float travels as one particular NaN, and a zone as metadata of the dtype. Both survive
copying and indexing, so they come back under any column name.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

# The first ten bits of that NaN's fraction, which even float16 has room for.
_NULL_BITS = 0b1010100101


def _fraction_shift(values: NDArray[Any]) -> int:
    return int(np.finfo(values.dtype).nmant) - 10


def to_flat_numpy(array: pa.Array) -> NDArray[Any]:
    values: NDArray[Any] = array.to_numpy(zero_copy_only=False)
    if pa.types.is_floating(array.type) and array.null_count:
        values, null = values.copy(), array.is_null().to_numpy(zero_copy_only=False)
        values[null] = np.nan
        values.view(f"u{values.itemsize}")[null] |= _NULL_BITS << _fraction_shift(values)
    if pa.types.is_timestamp(array.type) and array.type.tz:
        values = values.view(np.dtype(values.dtype.str, metadata={"tz": array.type.tz}))
    return values


def from_flat_numpy(values: NDArray[Any], null: NDArray[np.bool_] | None = None) -> pa.Array:
    """The result may share the memory of ``values``."""
    if values.dtype.kind == "f" and np.isnan(values).any():
        bits = values.view(f"u{values.itemsize}") >> _fraction_shift(values) & 0x3FF
        ours = np.isnan(values) & (bits == _NULL_BITS)
        null = ours if null is None else null | ours
    array = pa.array(values, mask=null)
    if values.dtype.metadata and (zone := values.dtype.metadata.get("tz")):
        return (
            array.cast(pa.timestamp(array.type.unit, zone)) if values.dtype.kind == "M" else array
        )
    return array
