"""Reads Parquet files, a batch at a time.

A few bytes of Parquet can stand for gigabytes, so rows are measured before they are unpacked.
"""

from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow
import pyarrow.compute
from numpy.typing import NDArray
from pyarrow.parquet import ParquetFile

from modelyard.core.errors import InputError
from modelyard.datasets.values import (
    MAX_RECORD_CHARACTERS,
    TOO_LONG,
    UNPACKS_TOO_FAR,
    RawRecord,
    max_unpacked_bytes,
)

_BATCH_ROWS = 256
_BATCH_BYTES = 16 * 2**20
_MAX_MEASURED_BYTES = 64 * 2**20
_UNMEASURED_ROW_BYTES = 2**20
_BYTES_PER_LIST_ITEM = 64


def parquet_records(file: IO[bytes], name: str) -> Iterator[RawRecord]:
    try:
        # The buffer keeps a column from being read whole, however large its row group is.
        table = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        for batch in _batches(file, table, name):
            for fields in batch.to_pylist(maps_as_pydicts="lossy"):
                yield RawRecord(None, {key: _without_nulls(value) for key, value in fields.items()})
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = str(error).partition("\n")[0][:120]
        raise InputError(f"{name} is damaged or cut short ({cause}). Write the Parquet file again.") from None


def _without_nulls(value: Any) -> Any:
    """Drop the null keys of nested objects: Parquet gives each object the keys of all the others."""
    if isinstance(value, dict):
        return {str(key): _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _batches(file: IO[bytes], table: Any, name: str) -> Iterator[Any]:
    """Yield batches of a bounded size. Raises for a file that unpacks too far."""
    metadata = table.metadata
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    allowance = max_unpacked_bytes(file) - sum(_stated_bytes(group, table.schema) for group in groups)
    if allowance < 0:
        raise InputError(f"{name} {UNPACKS_TOO_FAR}")
    # Dictionary encoding can repeat one long text any number of times, which the stated sizes do not count.
    packed = ParquetFile(file, metadata=metadata, read_dictionary=range(metadata.num_columns))
    rows_read = 0
    for index, group in enumerate(groups):
        sizes, batch_rows = np.zeros(group.num_rows), _BATCH_ROWS
        for column in range(group.num_columns):
            chunk = group.column(column)
            # This also repeats text, and Arrow cannot keep it packed.
            if "DELTA_BYTE_ARRAY" in chunk.encodings:
                batch_rows = 1
            elif _is_measurable_text(chunk) and chunk.total_uncompressed_size <= _MAX_MEASURED_BYTES:
                texts = packed.reader.read_row_group(index, [column], use_threads=False).column(0)
                sizes += np.concatenate([np.zeros(0), *map(_text_bytes, texts.chunks)])
            else:  # such as a column of photos, of which a whole batch would take a gigabyte
                sizes += min(chunk.total_uncompressed_size / max(group.num_rows, 1), _UNMEASURED_ROW_BYTES)
        # A few overlong rows are unpacked, and reported as bad rows like those of any other format.
        overlong = np.flatnonzero(sizes > MAX_RECORD_CHARACTERS)
        if sizes[overlong].sum() > allowance:
            raise InputError(f"{name}, row {rows_read + overlong[0] + 1}: {TOO_LONG}")
        batch_rows = int(np.clip(_BATCH_BYTES // sizes.max(initial=1), 1, batch_rows))
        for batch in table.iter_batches(batch_rows, row_groups=[index], use_threads=False):
            rows_read += batch.num_rows
            if (size := batch.get_total_buffer_size()) > batch.num_rows * MAX_RECORD_CHARACTERS:
                allowance -= size
                if allowance < 0:
                    raise InputError(f"{name}, row {rows_read}: {TOO_LONG}")
            yield batch


def _is_measurable_text(chunk: Any) -> bool:
    return chunk.physical_type == "BYTE_ARRAY" and "DELTA_LENGTH_BYTE_ARRAY" not in chunk.encodings


def _stated_bytes(group: Any, schema: Any) -> int:
    """Estimate a row group's size in memory from the file's footer."""
    total = 8 * group.num_rows
    for column in range(group.num_columns):
        chunk = group.column(column)
        list_items = max(chunk.num_values - group.num_rows, 0)
        total += chunk.total_uncompressed_size + _BYTES_PER_LIST_ITEM * list_items
        total += chunk.num_values * max(schema.column(column).length, 1)
    return int(total)


def _text_bytes(array: Any) -> NDArray[Any]:
    """The bytes of text in each row of an array that has a single leaf column."""
    if isinstance(array, pyarrow.ExtensionArray):
        return _text_bytes(array.storage)
    if isinstance(array, pyarrow.DictionaryArray):
        lengths = np.append(_text_bytes(array.dictionary), 0)
        return np.asarray(lengths[array.indices.fill_null(-1).to_numpy()])
    if isinstance(array, pyarrow.StructArray):
        return _text_bytes(array.field(0))
    if pyarrow.types.is_nested(array.type):
        rows = pyarrow.compute.list_parent_indices(array).to_numpy()
        return np.bincount(rows, _text_bytes(array.flatten()), len(array))
    return np.asarray(pyarrow.compute.binary_length(array.cast(pyarrow.large_binary())).fill_null(0))
