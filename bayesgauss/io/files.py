"""CSV, Parquet, Excel and ARFF files as batches of named Arrow columns."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, dropwhile, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineWorkbook

from bayesgauss.io.numbers import ANY_NUMBER, DECIMAL_MARKS, MISSING_NUMBERS

SEPARATORS = ",;\t| "
TAB_RUNS = "\t+"  # the separator of text that is aligned with tabs
HEADER_SEARCH_LINES = 100
MAX_FIELD_LENGTH = 2**24
ROW_NAMES = "row"  # the name given to an unnamed index column
TEXT = pa.large_string()  # the type of every text column in a batch
UNSUPPORTED_FORMATS = {"SPSS": rb"\$FL[23]", "Stata": rb"<stata_dta>|[f-s][\x01\x02]\x01\x00"}
# An XLSX cell with a formula and no value. The type "str" marks a result that is empty text.
UNSAVED_FORMULA = rb'<c (?![^>]*t="str")[^>]*><f[^>]*(/>|>[^<]*</f>)(<v ?/>|<v></v>)?</c>'
# A comment, which is not captured; or a quoted value, a brace, a word or an empty field.
ARFF_TOKEN = r"""%.*|('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[{}]|[^\s,{}]+|,(?=\s*,))"""
ARFF_TYPE = r"(?i)numeric|integer|real|string|date"
ARFF_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}

Record = tuple[int, list[str]]  # a line number and its fields


class ReadOptions(NamedTuple):
    """The properties of a file that its content does not determine."""

    decimal: str | None = None
    encoding: str = "utf-8"
    has_header: bool = True
    sheet: str | None = None
    distinct_labels: bool = False
    drop_unlabeled: bool = False


class Header(NamedTuple):
    line_number: int  # 0 if the file has no header line
    names: list[str]
    has_row_names: bool = False


class Batch(NamedTuple):
    columns: list[pa.Array]
    line_numbers: Sequence[int]  # row numbers, in a format without lines


@dataclass
class TableFile:
    """A file's column names and rows, independent of its format."""

    names: list[str]
    read_batches: Callable[[int], Iterator[Batch]]  # takes the maximum row count of a batch
    line_term: str = "row"
    separator: str = ","
    index_columns: list[int] = field(default_factory=list)
    categorical_columns: list[int] = field(default_factory=list)
    has_nulls: bool = False  # whether a missing value is distinct from any text
    is_arff: bool = False  # it declares its labels, and always has a decimal point
    row_count: int | None = None


def open_file(path: Path, expected_names: Sequence[str], options: ReadOptions) -> TableFile:
    """Open ``path`` as Parquet or Excel by its signature, as ARFF by its suffix, or as CSV."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a directory or a pipe. Name one data file.")
    with path.open("rb") as file:
        signature = file.read(16)
    for name, pattern in UNSUPPORTED_FORMATS.items():
        if re.match(pattern, signature):
            raise ValueError(f"{path} is in {name} format, which is unsupported. Export it as CSV.")
    if signature.startswith(b"PAR1\x15"):  # the magic number, then a Thrift field
        return _open_parquet(path)
    if signature.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):  # ZIP or OLE container
        return _open_workbook(path, expected_names, options)
    if ".arff" in map(str.lower, path.suffixes[-2:]):
        return _open_arff(path, options)
    return _open_csv(path, expected_names, options)


def normalize_name(text: str) -> str:
    """Return ``text`` without differences of case, padding and Unicode form."""
    return unicodedata.normalize("NFKC", text).casefold().strip()


@contextmanager
def _translate_errors(path: Path, file_type: str, *types: type[Exception]) -> Iterator[None]:
    """Raise a library's exceptions of the given ``types`` as a ValueError that names ``path``."""
    try:
        yield
    except types as error:
        raise ValueError(f"{path} is an unsupported or damaged {file_type} file: {error}") from None


def _read_parquet_metadata(path: Path) -> pq.FileMetaData:
    try:
        return pq.read_metadata(path)
    except pa.ArrowNotImplementedError:
        # The embedded Arrow schema has a type that PyArrow lacks, such as Polars' Int128, and no
        # option skips that schema. Without it the column is binary, and can be ignored by name.
        content = np.memmap(path, mode="r")
        footer = bytes(content[-8 - int.from_bytes(content[-8:-4], "little") :])
        return pq.read_metadata(io.BytesIO(footer.replace(b"ARROW:schema", b"ARROW:unused")))


def _open_parquet(path: Path) -> TableFile:
    translate_errors = partial(_translate_errors, path, "Parquet", pa.ArrowException, OSError)
    open_parquet = partial(pq.ParquetFile, path, pre_buffer=False, buffer_size=2**16)
    with translate_errors():
        metadata = _read_parquet_metadata(path)
        schema = metadata.schema.to_arrow_schema()

    def read_batches(max_rows: int) -> Iterator[Batch]:
        start = 1
        with (
            translate_errors(),
            open_parquet(metadata=metadata, page_checksum_verification=True) as file,
        ):
            for batch in file.iter_batches(max_rows):
                stop = start + len(batch)
                yield Batch(list(map(_decode_column, batch.columns)), range(start, stop))
                start = stop

    index_names = (schema.pandas_metadata or {}).get("index_columns", [])
    return TableFile(
        [ROW_NAMES if name == "__index_level_0__" else name for name in schema.names],
        read_batches,
        index_columns=[i for i, name in enumerate(schema.names) if name in index_names],
        categorical_columns=[i for i, t in enumerate(schema.types) if pa.types.is_dictionary(t)],
        has_nulls=True,
        row_count=metadata.num_rows,
    )


def _decode_column(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.type == pa.uuid():
        return pa.array([value and str(value) for value in column.to_pylist()], TEXT)
    return column.cast(TEXT) if column.type in (pa.string(), pa.string_view()) else column


def _open_workbook(path: Path, expected_names: Sequence[str], options: ReadOptions) -> TableFile:
    with _translate_errors(path, "Excel", CalamineError), path.open("rb") as file:
        workbook = CalamineWorkbook.from_filelike(file)
        names = workbook.sheet_names
        sheets = {name: workbook.get_sheet_by_name(name, load_merged_cells=True) for name in names}
    if options.sheet not in (None, *names):
        raise ValueError(f"{path} has no sheet {options.sheet!r}. Its sheets are {names}.")
    if zipfile.is_zipfile(path) and _has_unsaved_formula(path):
        message = "has formulas without a saved value, which count as missing. Save it from Excel."
        warnings.warn(f"{path} {message}", stacklevel=1)
    decimal_mark = DECIMAL_MARKS[options.decimal or "point"]

    def read_records(name: str, row_count: int | None = None) -> Iterator[Record]:
        rows: list[list] = sheets[name].to_python(
            skip_empty_area=False, nrows=row_count, preserve_errors=True
        )
        for (top, column), (bottom, _) in sheets[name].merged_cell_ranges:
            for row in rows[top + 1 : bottom + 1]:  # slices, since the range may exceed the data
                row[column : column + 1] = rows[top][column : column + 1]
        for number, row in enumerate(rows, 1):
            yield number, [_format_cell(value, decimal_mark) for value in row]

    names = [name for name in names if sheets[name].height and options.sheet in (None, name)]
    samples = {name: list(read_records(name, HEADER_SEARCH_LINES)) for name in names}
    name, header = _find_header(path, samples, expected_names, options.has_header)
    if len(names) > 1:
        message = f"Reading sheet {name!r} of {path}. Choose another with --sheet."
        warnings.warn(message, stacklevel=1)
    return TableFile(
        header.names,
        lambda max_rows: _batch_records(path, header, read_records(name), max_rows),
        index_columns=[0] * header.has_row_names,
    )


def _has_unsaved_formula(path: Path) -> bool:
    """Search the XML of every sheet, since Calamine returns such a cell as empty."""
    with _translate_errors(path, "Excel", zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        sheets = [name for name in archive.namelist() if name.startswith("xl/worksheets/")]
        return any(re.search(UNSAVED_FORMULA, archive.read(name)) for name in sheets)


def _format_cell(value: object, decimal_mark: str) -> str:
    """Return a cell's value as a CSV field. Floats round-trip exactly."""
    is_float = isinstance(value, float)
    return repr(value).removesuffix(".0").replace(".", decimal_mark) if is_float else str(value)


def _open_arff(path: Path, options: ReadOptions) -> TableFile:
    # scipy.io.arff rejects string attributes, sparse rows and non-ASCII values.
    names: list[str] = []
    levels: dict[int, list[str]] = {}  # of each nominal attribute
    for data_line, tokens in _tokenize_arff(path, options):
        match [tokens[0].lower(), *tokens[1:]]:
            case ["@data"]:
                break
            case ["@attribute", name, "{", *values, "}"] if values:
                levels[len(names)] = values
                names.append(name)
            case ["@attribute", name, kind, *_] if re.match(ARFF_TYPE, kind):
                names.append(name)
            case [keyword, *_] if keyword != "@relation":
                raise ValueError(
                    f"{path}, line {data_line}: expected @data, or an @attribute that is numeric, "
                    "string, date or a list of one or more levels. Correct the line."
                )
    else:
        raise ValueError(f"{path} has no @data line. Add it, or remove the suffix .arff.")
    defaults = {str(index): levels.get(index, ["0"])[0] for index in range(len(names))}

    def read_records() -> Iterator[Record]:
        for number, fields in dropwhile(lambda r: r[0] <= data_line, _tokenize_arff(path, options)):
            if fields[0] == "{" and fields[-1] == "}" and len(fields) % 2 == 0:
                # A sparse row. An invalid index adds a field, which _batch_records reports.
                given = dict(zip(fields[1:-1:2], fields[2::2], strict=True))
                fields = list((defaults | given).values())
            for index, values in levels.items():
                if len(fields) == len(names) and fields[index] and fields[index] not in values:
                    raise ValueError(
                        f"{path}, line {number}, column {names[index]!r}: {fields[index]!r} is "
                        "not a declared level. Correct it, or add it to the @attribute line."
                    )
            yield number, fields

    return TableFile(
        names,
        lambda max_rows: _batch_records(path, Header(0, names), read_records(), max_rows),
        "line",
        categorical_columns=list(levels),
        has_nulls=True,
        is_arff=True,
    )


def _tokenize_arff(path: Path, options: ReadOptions) -> Iterator[Record]:
    """Yield the unquoted tokens of each line that has any. A missing value is an empty string."""

    def unquote(token: str) -> str:
        if token[0] in "'\"" and token[1:].endswith(token[0]):
            return re.sub(r"\\(.)", lambda m: ARFF_ESCAPES.get(m[1], m[1]), token[1:-1])
        return "" if token in ("?", ",") else token

    with _open_text(path, options) as text:
        for number, line in enumerate(text, 1):
            if tokens := [unquote(token) for token in re.findall(ARFF_TOKEN, line) if token]:
                yield number, tokens


@contextmanager
def _open_text(path: Path, options: ReadOptions) -> Iterator[io.TextIOWrapper]:
    encoding = "utf-8-sig" if options.encoding == "utf-8" else options.encoding
    try:
        with (
            _translate_errors(path, "compressed or text", OSError),
            io.TextIOWrapper(pa.input_stream(path), encoding, newline="") as text,
        ):
            yield text
    except UnicodeError:
        raise ValueError(
            f"{path} is not Parquet, Excel or {options.encoding} text. Save it as UTF-8 CSV, or "
            "name its encoding, such as --encoding cp1252 or --encoding utf-16."
        ) from None


def _open_csv(path: Path, expected_names: Sequence[str], options: ReadOptions) -> TableFile:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_LENGTH))
    with _open_text(path, options) as text:
        lines = list(islice(text, HEADER_SEARCH_LINES))
    samples = {separator: list(_parse_csv(path, lines, separator)) for separator in SEPARATORS}
    # Tabs align the text if the rows differ in their field count, but not in their value count.
    rows = [fields for _, fields in samples["\t"] if any(fields[1:])]
    if len(set(map(len, rows))) > 1 and len({sum(map(bool, fields)) for fields in rows}) == 1:
        del samples["\t"]
        samples[TAB_RUNS] = list(_parse_csv(path, lines, TAB_RUNS))
    separator, header = _find_header(path, samples, expected_names, options.has_header)

    # R's write.table has no header field for the row names, which are distinct and not fractions.
    # Beside a comma or semicolon they must be quoted, to differ from rows with a surplus field.
    body = [(n, fields) for n, fields in samples[separator] if n > header.line_number and fields]
    if header.line_number and body and len(body[0][1]) == len(header.names) + 1:
        row_names = {fields[0] for _, fields in body if not re.search(r"\d[.,]\d+$", fields[0])}
        is_quoted = lines[body[0][0] - 1].startswith('"')
        if len(row_names) == len(body) and (is_quoted or separator.isspace()):
            header = Header(header.line_number, [ROW_NAMES, *header.names], has_row_names=True)
    if len(body) > 1 and _is_orange_header(body[0][1], body[1][1]):
        raise ValueError(
            f"{path}, lines {body[0][0]} and {body[1][0]} are Orange's column types and roles, not "
            "data. Delete them, and name the columns with --label and --ignore."
        )

    def read_batches(max_rows: int) -> Iterator[Batch]:
        with _open_text(path, options) as text:
            start = 1
            while lines := list(islice(text, max_rows if start > header.line_number else 1)):
                is_body = start > header.line_number
                if is_body and (columns := _split_lines(lines, separator, len(header.names))):
                    yield Batch(columns, range(start, start + len(lines)))
                else:
                    records = _parse_csv(path, lines, separator, header, start, text)
                    yield from _batch_records(path, header, records, max_rows)
                start += len(lines)

    return TableFile(header.names, read_batches, "line", separator, [0] * header.has_row_names)


def _is_orange_header(types: list[str], roles: list[str]) -> bool:
    has_types = {"continuous", "discrete", "string", "time", *"cdst"}.issuperset(types)
    has_roles = {"", "class", "meta", "ignore", "weight", *"cmiw"}.issuperset(roles)
    return len(roles) > 1 and has_roles and ("class" in roles or (has_types and "" in roles))


def _split_lines(lines: list[str], separator: str, width: int) -> list[pa.Array] | None:
    """The fast path: return the columns if each line is a record that all parsers read alike."""
    content = "".join(lines)
    if separator in (" ", TAB_RUNS) or content.startswith("\ufeff"):
        return None
    field = rf'("[^"\r\n]*"|[^"{separator}\r\n]*)'
    pattern = rf"^({field}[{separator}\r\n])*{field}$"
    if '"' in content and not pc.match_substring_regex(pa.scalar(content, TEXT), pattern).as_py():
        return None
    buffer = pa.py_buffer(content.encode())
    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            buffer,
            pyarrow.csv.ReadOptions(use_threads=False, column_names=names, block_size=2**26),
            pyarrow.csv.ParseOptions(delimiter=separator),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT)),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != len(lines):
        return None
    return [pc.utf8_trim_whitespace(column.combine_chunks()) for column in table.columns]


def _parse_csv(
    path: Path,
    lines: list[str],
    separator: str,
    header: Header | None = None,
    start: int = 1,
    later_lines: Iterable[str] = (),
) -> Iterator[Record]:
    """Yield each record with its first line number. Below ``header``, detect unclosed quotes.

    If the last record continues in ``later_lines``, its lines are moved to ``lines``.
    """

    def iterate_lines() -> Iterator[str]:
        yield from lines
        for line in later_lines:
            lines.append(line)
            yield line

    reader = csv.reader(iterate_lines(), delimiter=separator[0], skipinitialspace=True)
    header_line = header.line_number if header else np.inf
    separator_count = min(len(header.names) - 1, 100) if header else 0
    quoted_row = re.compile(rf"[\r\n]([^\r\n{separator[0]}]*[{separator[0]}]){{{separator_count}}}")
    line_number = start
    try:
        for fields in reader:
            is_multiline = start + reader.line_num > line_number + 1
            if is_multiline and line_number > header_line and any(map(quoted_row.search, fields)):
                raise csv.Error
            if separator == " " and fields and not fields[-1]:
                fields.pop()  # padding at the end of the line
            yield line_number, list(filter(None, fields)) if separator == TAB_RUNS else fields
            if reader.line_num == len(lines):
                return
            line_number = start + reader.line_num
    except csv.Error:
        raise ValueError(
            f"{path}, line {line_number}: a quote is not closed on its line, or a field exceeds "
            f"{MAX_FIELD_LENGTH:,} characters. Close the quote or remove it."
        ) from None


def _find_header(
    path: Path, samples: dict[str, list[Record]], expected_names: Sequence[str], has_header: bool
) -> tuple[str, Header]:
    """Return the key (a separator or a sheet name) of the best of ``samples``, and its header.

    The header is the early record with the most ``expected_names``. That identifies the separator
    and skips a title without inference from the data.
    """
    expected = set(map(normalize_name, expected_names))
    candidates: list[tuple[tuple[float, ...], str, list[Record]]] = []
    for key, sample in samples.items():
        stripped = [(number, [text.strip() for text in fields]) for number, fields in sample]
        records = [record for record in stripped if any(record[1])]
        for index, ((_, fields), (_, below)) in enumerate(pairwise([*records, (0, [])])):
            is_aligned = len(fields) == len(below)
            if not has_header:
                score = (len(fields) > 1, is_aligned, np.mean(list(map(_is_number, fields))))
                candidates.append((score, key, records))
                break
            matches = expected.intersection(map(normalize_name, fields)) if expected else set()
            # A title can contain a name too, and so can a data row, as its label.
            is_text = bool(matches) and not any(map(_is_number, fields))
            name_count = sum(map(bool, fields[1:]))  # the first name may be empty
            rank = (len(matches), is_text, name_count > 0, key != " ", bool(matches) and is_aligned)
            candidates.append(((*rank, name_count), key, records[index:]))
    if not candidates:
        raise ValueError(f"{path} is empty. It needs a header and rows of data.")
    _, key, ((line_number, names), *body) = max(candidates, key=lambda candidate: candidate[0])
    if not has_header:
        return key, Header(0, [str(number + 1) for number in range(len(names))])

    first_row = body[0][1] if body else names
    if _is_data_row(names, first_row, expected):
        raise ValueError(
            f"{path}, line {line_number} is a row of data, not a header. Add a line of column "
            "names and use those, or pass --no-header to number the columns from 1."
        )
    # Some programs end only the header, or only the rows, with a separator.
    width = len(first_row)
    if not any(names[width:]) and not any(any(row[len(names) : width]) for _, row in body):
        names = [*names, *[""] * width][:width]
    names = [unicodedata.normalize("NFC", name) for name in names]
    if not names[0] and first_row[0]:
        return key, Header(line_number, [ROW_NAMES, *names[1:]], has_row_names=True)
    return key, Header(line_number, names)


def _is_number(text: str) -> bool:
    return re.fullmatch(ANY_NUMBER, text) is not None


def _is_data_row(names: Sequence[str], first_row: Sequence[str], expected: set[str]) -> bool:
    """Return whether a header candidate has its numbers in the same columns as ``first_row``."""
    matches = expected.intersection(map(normalize_name, names))
    if expected and not (
        0 < len(matches) <= max(2, len(names) / 2) and all(map(_is_number, matches))
    ):
        return False  # a name matches as text, or too many numbers match for a coincidence
    numbers = set(filter(_is_number, names))
    numberings = [set(map(str, range(start, start + len(numbers)))) for start in (0, 1)]
    if not numbers or (len(numbers) > 2 and numbers in numberings):
        return False
    return all(
        _is_number(name) == _is_number(value)
        for name, value in zip(names, first_row, strict=False)
        if name.lower() not in MISSING_NUMBERS and value.lower() not in MISSING_NUMBERS
    )


def _batch_records(
    path: Path, header: Header, records: Iterable[Record], max_rows: int
) -> Iterator[Batch]:
    """Yield the records below ``header`` as text columns. Skip blank lines of another width."""
    width = len(header.names)
    records = dropwhile(lambda record: record[0] <= header.line_number, records)
    for first_record in records:
        values: list[str] = []
        line_numbers = []
        for line_number, fields in chain([first_record], islice(records, max_rows - 1)):
            if len(fields) != width:
                if any(map(str.strip, fields)):
                    raise ValueError(
                        f"{path}, line {line_number} has {len(fields)} fields, expected {width}. "
                        "Give every row one field per column, and quote text that contains the "
                        "separator."
                    )
                if width > 1:
                    continue
                fields = [""]  # in a file of one column, a blank line is a missing value
            values += fields
            line_numbers.append(line_number)
        if row_count := len(line_numbers):
            column_order = np.arange(len(values)).reshape(row_count, width).T.ravel()
            text = pc.utf8_trim_whitespace(pa.array(values, TEXT)).take(column_order)
            yield Batch([text.slice(i * row_count, row_count) for i in range(width)], line_numbers)
