"""CSV output that a spreadsheet never evaluates as a formula."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bayesgauss.io.numbers import PLAIN_NUMBER

# A spreadsheet set to another separator starts a new field after ';', a tab or a line break.
FORMULA_START = r"(^|[;\t\r\n])([\s\"]*[=+\-@＝＋－＠])"
SAFE_TEXT = rf"{PLAIN_NUMBER}|^[-+]+$"  # -1 and + are common labels


def write_csv(file: BinaryIO, tables: Iterable[pa.Table]) -> None:
    """Write ``tables`` as one UTF-8 CSV, with an apostrophe before text that starts a formula."""
    with ThreadPoolExecutor(1) as pool:
        futures = (pool.submit(_format_csv, table, i == 0) for i, table in enumerate(tables))
        # The lookahead produces the next table while this one is formatted.
        for future, _ in pairwise(chain[Any](futures, [None])):
            remaining = memoryview(future.result())
            while remaining:  # an unbuffered standard output may accept a partial write
                remaining = remaining[file.write(remaining) :]


def _format_csv(table: pa.Table, header: bool) -> pa.Buffer:
    escaped_names = _escape_formulas(pa.array(table.column_names)).to_pylist()
    table = pa.table(list(map(_escape_formulas, table.columns)), names=escaped_names)
    buffer = pa.BufferOutputStream()  # PyArrow would change the type of an exception from a file
    pyarrow.csv.write_csv(table, buffer, pyarrow.csv.WriteOptions(include_header=header))
    return buffer.getvalue()


def _escape_formulas(column: pa.Array) -> pa.Array:
    if pa.types.is_primitive(column.type):
        return column
    text = column.cast(pa.string())
    escaped = pc.replace_substring_regex(text, FORMULA_START, r"\1'\2")
    return pc.if_else(pc.match_substring_regex(text, SAFE_TEXT), text, escaped)
