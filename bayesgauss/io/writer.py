"""CSV output that a spreadsheet never evaluates as a formula."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bayesgauss.io.numbers import PLAIN_NUMBER

# A spreadsheet set to another separator starts a new field after ';', a tab or a line break.
FORMULA_START = r"(^|[;\t\r\n])([\s\"]*[=+\-@＝＋－＠])"
SAFE_TEXT = rf"{PLAIN_NUMBER}|^[-+]+$"  # -1 and + are common labels


def write_csv(file: BinaryIO, names: Sequence[str], columns: Sequence[pa.Array]) -> None:
    """Write ``columns`` as UTF-8 CSV, with an apostrophe before text that starts a formula."""
    _write_buffer(file, _format_csv(names, columns, True))


class CsvWriter(AbstractContextManager):
    """Writes batches as ``write_csv`` does. Each is formatted during work on the next."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._pool = ThreadPoolExecutor(1)
        self._pending: Future[pa.Buffer] | None = None

    def write_batch(self, names: Sequence[str], columns: Sequence[pa.Array]) -> None:
        previous = self._pending
        self._pending = self._pool.submit(_format_csv, names, columns, previous is None)
        if previous is not None:
            _write_buffer(self._file, previous.result())

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._pool.shutdown()
        if self._pending is not None and error_type is None:
            _write_buffer(self._file, self._pending.result())


def _format_csv(names: Sequence[str], columns: Sequence[pa.Array], header: bool) -> pa.Buffer:
    escaped_names = _escape_formulas(pa.array(names)).to_pylist()
    table = pa.table(list(map(_escape_formulas, columns)), names=escaped_names)
    buffer = pa.BufferOutputStream()  # PyArrow would change the type of an exception from a file
    pyarrow.csv.write_csv(table, buffer, pyarrow.csv.WriteOptions(include_header=header))
    return buffer.getvalue()


def _write_buffer(file: BinaryIO, buffer: pa.Buffer) -> None:
    remaining = memoryview(buffer)
    while remaining:  # an unbuffered standard output may accept a partial write
        remaining = remaining[file.write(remaining) :]


def _escape_formulas(column: pa.Array) -> pa.Array:
    if pa.types.is_primitive(column.type):
        return column
    text = column.cast(pa.string())
    escaped = pc.replace_substring_regex(text, FORMULA_START, r"\1'\2")
    return pc.if_else(pc.match_substring_regex(text, SAFE_TEXT), text, escaped)
