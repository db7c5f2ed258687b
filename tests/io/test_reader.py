"""The table reader and the CSV writer, on the formats and dialects of common programs."""

import csv
import decimal
import gzip
import io
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bayesgauss.io import reader
from bayesgauss.io.files import ReadOptions
from bayesgauss.io.writer import write_csv

CLEAN = "a,b,kind\n1.5,-2,x\n1.234,4000,y\n0.25,6,x\n"
VALUES = [[1.5, -2], [1.234, 4000], [0.25, 6]]
ROWS = [["a", "b", "kind"], [1.5, -2, "x"], [1.234, 4000, "y"], [0.25, 6, "x"]]
ARFF = "% x\n@relation r\n@attribute a real\n@attribute 'b' numeric\n@attribute kind {x,y}\n@data\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", label="kind", **options):
        path = tmp_path / name
        if isinstance(content, pa.Table):
            pq.write_table(content, path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        read_options = {key: options.pop(key) for key in ReadOptions._fields if key in options}
        table = reader.TableReader(path, [label], ReadOptions(**read_options))
        return table.read_labeled(label, **options)

    return read


def create_workbook(**sheets):
    file = io.BytesIO()
    with pd.ExcelWriter(file) as workbook:
        for name, rows in sheets.items():
            pd.DataFrame(rows).to_excel(workbook, sheet_name=name, header=False, index=False)
    return file.getvalue()


def create_stata_file(version):
    file = io.BytesIO()
    pd.DataFrame(ROWS[1:], columns=ROWS[0]).to_stata(file, version=version)
    return file.getvalue()


DIALECTS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "byte-order mark, quoted header": '\ufeff"a"' + CLEAN[1:],
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned with tabs": "a\t\tb\tkind\n1.5\t\t-2\tx\n1.234\t4000\ty\n\t0.25\t6\t\tx\t\n",
    "title, aligned with tabs": "Beetles\na\tb\tkind\n1.5\t-2\tx\n1.234\t4000\ty\n0.25\t\t6\tx\n",
    "bars": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "quoted decimal commas": 'a,b,kind\n"1,5",-2,x\n"1,234",4000,y\n"0,25",6,x\n',
    "spaces between thousands": GERMAN.replace("4000", "4\u00a0000"),
    "blank rows": "\n" + CLEAN.replace("\n", '\n\n  \n,,\n,\n""\n'),
    "title": "Beetles by kind, 2024\n\n" + CLEAN,
    "title that lists names": "Beetles: size, kind, place, date\n" + GERMAN,
    "padded title": "kind;;\n;;\n" + GERMAN,
    "export details": 'Target,kind\n"Note","two\nlines"\n\n' + CLEAN,
    "separator line": "sep=;\n" + GERMAN,
    "group names": "size,,kind\n" + CLEAN,
    "empty last columns": CLEAN.replace("\n", ",,\n"),
    "separator after rows only": CLEAN.replace("x\n", "x,\n").replace("y\n", "y,\n"),
    "separator after header only": CLEAN.replace("kind", "kind,"),
    "empty first column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "padding": CLEAN.replace(",", " , "),
    "space before quotes": CLEAN.replace(",x", ', "x"').replace(",kind", ', "kind"'),
    "label in capitals": CLEAN.replace("kind", "KIND"),
    "exponents and signs": CLEAN.replace("4000", "+4E3").replace("-2", "−2"),
    "row names": '"",a,b,kind\n1,1.5,-2,x\n2,1.234,4000,y\n3,0.25,6,x\n',
    "rownames column": "rownames,a,b,kind\n1,1.5,-2,x\n2,1.234,4000,y\n4,0.25,6,x\n",
    "row.names column": "row.names,a,b,kind\n1,1.5,-2,x\n2,1.234,4000,y\n4,0.25,6,x\n",
    "spaces": CLEAN.replace(",", " "),
    "aligned with spaces": "  a      b kind\n1.5     -2 x  \n1.234 4000 y\n0.25     6 x \n",
    "write.table": '"a" "b" "kind"\n"1" 1.5 -2 "x"\n"2" 1.234 4000 "y"\n"3" 0.25 6 "x"\n',
    "write.table, commas": 'a,b,kind\n"1",1.5,-2,"x"\n"2",1.234,4000,"y"\n"3",0.25,6,"x"\n',
    "write.table, tabs": "a\tb\tkind\nr\t1.5\t-2\tx\ns\t1.234\t4000\ty\nt\t0.25\t6\tx\n",
    "long field": f"id,a,b,kind\n{'x' * 200_000},1.5,-2,x\n2,1.234,4000,y\n3,0.25,6,x\n",
    "Excel": create_workbook(data=[["Title", "", ""], [""] * 3, *ROWS[:2], [""] * 3, *ROWS[2:]]),
    "id column": "ID,a,b,kind\n1,1.5,-2,x\n2,1.234,4000,y\n3,0.25,6,x\n",
}


@pytest.mark.parametrize("content", DIALECTS.values(), ids=DIALECTS)
def test_dialects_give_the_same_table(read, content):
    X, y = read(content)
    assert (list(X), X.to_numpy().tolist(), list(y)) == (["a", "b"], VALUES, ["x", "y", "x"])


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN.replace("4000", '"4,000"'), {"decimal": "point"}),
        (GERMAN.replace("4000", "4.000,0"), {"decimal": "comma"}),
        (("Käfer\n" + GERMAN).encode("cp1252"), {"encoding": "cp1252"}),
        (CLEAN.replace(",", "\t").encode("utf-16"), {"encoding": "utf-16"}),
        (gzip.compress(CLEAN.encode(), mtime=0), {"name": "data.csv.gz"}),
        (CLEAN.replace("\n", ",note\n"), {"ignored": ["note"]}),
        (CLEAN.replace("\n", ",name\n"), {"features": ["a", "B"]}),
        (CLEAN + "7,8,NA\n9,1,\n", {"drop_unlabeled": True}),
        (CLEAN.partition("\n")[2], {"has_header": False, "label": "3"}),
        (GERMAN.partition("\n")[2], {"has_header": False, "label": "3"}),
        (CLEAN.partition("\n")[2].replace(",", " "), {"has_header": False, "label": "3"}),
        (CLEAN.replace("a,b,kind", "0,1,2"), {"label": "2"}),
        (create_workbook(old=ROWS[:2], new=ROWS), {"sheet": "new", "decimal": "comma"}),
        (ARFF + CLEAN.partition("\n")[2], {"name": "data.arff"}),
        (ARFF.replace("real", "INTEGER") + CLEAN.partition("\n")[2], {"name": "integer.arff"}),
        (ARFF.replace("real", "real [0,2]") + CLEAN.partition("\n")[2], {"name": "range.arff"}),
        (ARFF + CLEAN.partition("\n")[2], {"name": "data.arff", "decimal": "comma"}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_options_resolve_ambiguous_files(read, content, options):
    assert read(content, **options)[0].to_numpy().tolist() == VALUES


INVALID_FILES = [
    ("a,kind\n1,x,9\n2,y,9\n", r"line 2 has 3 fields, expected 2"),
    ('t\n\na,kind\n1,"x\ny"\n\n2\n', r"line 7 has 1 field"),
    ("a,kind\n1,2,kind\n2,3,other\n", r"line 2 has 3 fields"),
    ("a;kind\n1.234,5;x\n", r"line 2, column 'a': '1.234,5' .* --decimal comma"),
    ("a,kind\n1,5,x\n", r"line 2 has 3 fields"),
    ("a;kind\n12;x\n1,234;y\n", r"line 3, column 'a': '1,234' could .* --decimal comma"),
    ("a;kind\n12;x\n1.234;y\n", r"line 3, column 'a': '1.234' could .* --decimal point"),
    ('a,kind\n"1,234",x\n', r"line 2, column 'a': '1,234' could"),
    ("a;kind\n1.234;x\n1,234;y\n", r"line 2, column 'a': '1.234' could"),
    ("a;b;kind\n1,5;2;x\n\n2;1.234;y\n", r"line 4, column 'b': '1.234' .* --decimal comma"),
    ('a,kind\n1.5,x\n"1,234",y\n', r"line 3, column 'a': '1,234' .* --decimal point"),
    ("a,kind\ncm,\n1,x\n", r"line 2, column 'a': 'cm' is not a finite number"),
    ("a,kind\n1,x\n#DIV/0!,x\n", r"line 3, column 'a': '#DIV/0!'"),
    ("a,kind\n1,x\n-,x\n", r"line 3, column 'a': '-'"),
    ("a,kind\n1,x\n1e999,x\n", r"line 3, column 'a': the value is infinite"),
    ("a,kind\n1,x\n2, \n", r"line 3, column 'kind': the label is missing"),
    ("a,kind\n1,x\n2,NA\n", r"line 3, .* --drop-unlabeled. If 'NA' .* --distinct-labels"),
    ("a,kind\n1,1\n2,1.0\n", r"line 3, .* '1.0' is nearly the earlier '1'.* --distinct-labels"),
    ("a\tkind\n1.5\tx\t9\n2.5\ty\t9\n", r"line 2 has 3 fields"),
    ("a,kind\n5%,x\n$7,y\n8 kg,y\n", r"line 2, column 'a': '5%'"),
    ("a,kind\n-,x\n-,x\n-,y\n1,x\n", r"line 2, column 'a': '-'"),
    ("a,b,kind\n1,2,x\n1o,2,\n1,2o,x\n", r"(?s)3, column 'a'.*4, column 'b'.*3, column 'kind'"),
    ("a,kind\n1,x\n2,y\n3,Total\n", r"line 4 is a row of totals"),
    ("a,kind\n1,Oak\n2,oak\n", r"line 3, column 'kind': 'oak' is nearly the earlier 'Oak'"),
    ('a,kind\n1,x\n2,"y\n3,x\n4,y\n', r"line 3: a quote is not closed"),
    ('a,kind\n1,"x\n2,y\n3,x"\n4,y\n', r"line 2: a quote is not closed"),
    ("a,a,kind\n1,2,x\n", r"2 columns 'a'"),
    ("a,,kind\n1,2,x\n", r"column 2: it has values but no name"),
    ("a,kinds\n1,x\n", r"no column 'kind'. Is 'kinds' meant\?"),
    ("kind\nx\n", r"no labeled rows with features"),
    ("a,kind\n", r"no rows"),
    ("", r"is empty"),
    ("a,kind\n1,Käfer\n".encode("cp1252"), r"--encoding"),
    (("a,kind\n" + "1,x\n" * 9000 + "1,Käfer\n").encode("cp1252"), r"--encoding"),
    (CLEAN.encode("utf-16"), r"--encoding"),
    ("a\tkind\ndiscrete\tdiscrete\n\tclass\nu\tx\n", r"lines 2 and 3 are Orange's"),
    ("a\tkind\nu v\tx y\nmeta\tclass\nu\tx\n", r"Orange's column types"),
    ("a\tkind\nd\td\n\t\nu\tx\n", r"Orange's .* Delete them"),
    ("a\tb\tkind\n1\t\t2\tx\n1\t\tx\n", r"line 2 has 4 fields"),
    (b"$FL2@(#) IBM SPSS STATISTICS \xff", r"SPSS format.* Export it as CSV"),
    (create_stata_file(114), r"Stata format.* Export it as CSV"),
    (create_stata_file(118), r"data.csv is in Stata format"),
    (b"PAR1\x15 cut short", r"damaged Parquet"),
    (pa.table({"a": [1, 2], "kind": [1, None]}), r"row 2, column 'kind': the label is missing"),
    (pa.table({"a": [1], "kind": [[1]]}), r"'kind': the type list.* cannot be a label"),
    (pa.table({"a": [[1]], "kind": [1]}), r"data.csv, row 1, column 'a': the type list"),
    (create_workbook(data=[*ROWS, ["1.O", 2, "x"]]), r"row 5, column 'a': '1.O'"),
    (create_workbook(data=[*ROWS, [1, "#DIV/0!", "x"]]), r"row 5, column 'b': '#DIV/0!'"),
    (create_workbook(data=ROWS)[:900], r"data.csv is an unsupported or damaged Excel file"),
    (pa.table({"a": pd.to_datetime(["2020"]), "kind": [1]}), r"'a': the type timestamp.* --ignore"),
]


@pytest.mark.parametrize(
    ("content", "message"), INVALID_FILES, ids=[case[1] for case in INVALID_FILES]
)
def test_invalid_file_raises_with_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_labels_stay_text_and_a_byte_order_mark_is_dropped(read):
    labels = ["NA", "None", "01", "1", "1.0", "nan", "-1", "=1+1", "total"]
    X, y = read(
        "\ufeffkind,a\n" + "".join(f"{label},2\n" for label in labels), distinct_labels=True
    )
    assert list(read("a,kind\n1,None\n2,01\n3,1\n")[1]) == ["None", "01", "1"]
    assert (list(X), list(y)) == (["a"], labels)


def test_labels_are_unicode_normalized_and_case_sensitive(read):
    _, y = read("a,kind\n1,\u00e9\n2,e\u0301\n3,\u00c9\n", distinct_labels=True)
    assert list(y) == ["é", "é", "É"]


def test_missing_values_and_booleans(read):
    fields = ["", " ", "NA", "n/a", "NaN", "#N/A", "NULL", "None", "?", ".", "TRUE", "false"]
    X, _ = read("a,kind\n" + "".join(f"{field},x\n" for field in fields))
    np.testing.assert_array_equal(X["a"], [np.nan] * 10 + [1, 0])


def test_empty_and_row_counting_columns_warn(read):
    with pytest.warns(UserWarning) as caught:
        X, _ = read("n,none,kind\n" + "".join(f"{row},,x\n" for row in range(10)))
    assert list(X) == ["n"]
    assert [str(warning.message)[:17] for warning in caught] == [
        "Column 'n' counts",
        "Column 'none' is ",
    ]


def test_values_lines_and_the_decimal_mark_carry_across_batches(read, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_FIELD_COUNT", 100)
    values = np.random.default_rng(0).normal(size=2000)
    content = "a;kind\n" + "".join(f"{value};x\n \n" for value in values).replace(".", ",")
    np.testing.assert_array_equal(read(content)[0]["a"], values)
    with pytest.raises(ValueError, match=r"line 4002, column 'a': '1\.5'"):
        read(content + "1.5;x\n")


@pytest.mark.parametrize(
    "labels",
    [
        pa.array([2**62 + 1, 2**62]),
        pa.array([True, False]),
        pa.array(["01", "1"]),
        pa.array(["NA", "None"], pa.large_string()).dictionary_encode(),
    ],
    ids=lambda labels: str(labels.type),
)
def test_parquet_keeps_label_types(read, labels):
    columns = {"a": pa.array([1, None], pa.int8()), "b": [decimal.Decimal("0.5")] * 2}
    X, y = read(pa.table({**columns, "c": ["1.5", "NA"], "kind": labels}))
    np.testing.assert_array_equal(X, [[1, 0.5, 1.5], [np.nan, 0.5, np.nan]])
    assert repr(y.tolist()) == repr(labels.to_pylist())


@pytest.mark.parametrize(
    "index",
    [[7, 1, 2], pd.Index([7, 1, 2], name="sample"), pd.MultiIndex.from_arrays([[7, 1, 2]] * 2)],
)
def test_pandas_index_is_not_a_feature(read, index):
    frame = pd.DataFrame({"a": [1, 2, 3], "kind": list("xyx")}, index=index)
    assert list(read(pa.table(frame))[0]) == ["a"]


@pytest.mark.parametrize("content", ["1,14.2\n2,13.1\n", "size,kind\n14.2,1\n13.1,2\n"])
def test_data_row_is_not_used_as_header(read, content):
    with pytest.raises(ValueError, match=r"is a row of data.* --no-header"):
        read(content, label="1")


def test_quoted_labels_do_not_depend_on_padding_or_batch_boundaries(read, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_FIELD_COUNT", 14)
    _, y = read(
        "a,kind\r\n" + '1,"a\r\nb"\r\n2, "a\r\nb"\r\n3, "c,""d"""\r\n4,"c,""d"""\r\n' * 2000
    )
    assert list(y) == ["a\r\nb", "a\r\nb", 'c,"d"', 'c,"d"'] * 2000


@pytest.mark.parametrize("field_count", [3, 6, 9, 1000])
def test_fast_path_and_fallback_path_agree_on_values_and_lines(read, monkeypatch, field_count):
    monkeypatch.setattr(reader, "BATCH_FIELD_COUNT", field_count)
    rows = ['1,"u,v",x', "2 , w ,x", "", '3,5" nail,x', '4,"p\nq",x', '5,"",x', '6,"a""b",x']
    content = "a,note,kind\n" + "\r\n".join(rows) + "\r"
    X, _ = read(content)
    assert X["a"].tolist() == [1, 2, 3, 4, 5, 6]
    assert X["note"].fillna("").tolist() == ["u,v", "w", '5" nail', "p\nq", "", 'a"b']
    with pytest.raises(ValueError, match="line 11, column 'a': '8x'"):
        read(content + "7,w,x\n8x,w,x\n")


def test_parquet_page_checksums_are_verified(read):
    file = io.BytesIO()
    options = {"compression": None, "use_dictionary": False, "write_statistics": False}
    pq.write_table(pa.table({"a": [2.5], "kind": ["x"]}), file, write_page_checksum=True, **options)
    assert read(file.getvalue())[0]["a"].tolist() == [2.5]
    with pytest.raises(ValueError, match=r"data\.csv .* damaged Parquet .* checksum"):
        read(file.getvalue().replace(np.float64(2.5).tobytes(), np.float64(163840).tobytes()))


def test_int128_column_is_reported_by_name_and_can_be_ignored(read):
    file = io.BytesIO()
    pl.DataFrame({"a": [2.5], "n": pl.Series([1], dtype=pl.Int128), "kind": ["x"]}).write_parquet(
        file
    )
    # When PyArrow reads this footer, replace _read_parquet_metadata by pq.read_metadata.
    with pytest.raises(pa.ArrowNotImplementedError):
        pq.read_metadata(io.BytesIO(file.getvalue()))
    with pytest.raises(ValueError, match=r"data\.csv, row 1, column 'n': .* --ignore"):
        read(file.getvalue())
    assert read(file.getvalue(), ignored=["n"])[0].to_numpy().tolist() == [[2.5]]


@pytest.mark.parametrize("row_count", [3, 30_000])
def test_truncated_gzip_file_is_reported_by_name(read, row_count):
    content = gzip.compress(("a,kind\n" + "".join(f"{n},x\n" for n in range(row_count))).encode())
    with pytest.raises(ValueError, match=r"data\.csv\.gz .* damaged .*Truncated"):
        read(content[:-12], "data.csv.gz")


def test_workbook_sheet_is_chosen_by_its_header(read):
    content = create_workbook(
        notes=[["Beetles", "2024"]], data=[["a", "kind"], [0.1 + 0.2, 1], [2, 2]]
    )
    with pytest.warns(UserWarning, match="Reading sheet 'data'"):
        X, y = read(content)
    assert (X["a"].tolist(), list(y)) == ([pytest.approx(0.3), 2], ["1", "2"])
    with pytest.raises(ValueError, match=r"no sheet 'x'.*'notes', 'data'"):
        read(content, sheet="x")


def test_arff_nominal_attributes_are_categorical(read):
    content = ARFF.replace("'b' numeric", "b {0,1,'é f'}") + "1,0,x\n?,'é f',y\n2,?,x\n{0 3, 2 y}\n"
    X, y = read(content, "data.arff")
    expected = {"a": [1, np.nan, 2, 3], "b": pd.Categorical(["0", "é f", None, "0"])}
    pd.testing.assert_frame_equal(X, pd.DataFrame(expected))
    assert list(y) == ["x", "y", "x", "y"]
    with pytest.raises(ValueError, match=r"data\.arff, line 11 has 4 fields"):
        read(content + "1,0,x,9\n", "data.arff")


def test_arff_values_are_read_as_declared(read):
    content = r"""@RELATION 'a b'
        @ATTRIBUTE day DATE "yyyy-MM-dd HH:mm"
        @ATTRIBUTE "the region"{NA, '?', 'it\'s, 5%'} % a comment
        @ATTRIBUTE n INTEGER [1,10]
        @ATTRIBUTE kind {hid,hId,NA}
        @DATA
        "2020-01-01 10:00", NA, 1, hid % a comment
        ?,'?',,hId
        ?,"it's, 5%",3,NA
        ?,?,4,hid
        {}
    """
    X, y = read(content, "data.arff", ignored=["day"])
    regions = pd.Categorical(["NA", "?", "it's, 5%", None, "NA"])
    pd.testing.assert_frame_equal(
        X, pd.DataFrame({"the region": regions, "n": [1, np.nan, 3, 4, 0]})
    )
    assert list(y) == ["hid", "hId", "NA", "hid", "hid"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ARFF.replace("{x,y}", "{}"), "line 5: expected .* one or more levels"),
        (ARFF.replace("real", "relational"), "line 3: expected"),
        (CLEAN, "line 1: expected"),
        ("", "no @data line"),
        (ARFF, "no rows"),
        (ARFF + "1,2,z\n", "line 7, column 'kind': 'z' is not a declared level"),
        (ARFF + "1,2,?\n", "line 7, column 'kind': the label is missing"),
        (ARFF + "{3 1}\n", "line 7 has 4 fields"),
        (ARFF + "1,2\n", "line 7 has 2 fields"),
    ],
)
def test_invalid_arff_file_raises_with_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content, "data.arff")


def test_vertically_merged_cells_repeat_their_value(read):
    workbook = openpyxl.load_workbook(io.BytesIO(create_workbook(data=ROWS)))
    for cells in ("A2:A3", "C3:C4", "F2:F9"):
        workbook.active.merge_cells(cells)
    workbook.save(file := io.BytesIO())
    X, y = read(file.getvalue())
    assert (X["a"].tolist(), list(y)) == ([1.5, 1.5, 0.25], ["x", "y", "y"])


def test_only_a_formula_without_a_saved_value_warns(read, recwarn):
    content = create_workbook(data=[*ROWS, ["=1+1", 2, "x"]])
    with pytest.warns(UserWarning, match="formulas without a saved value"):
        read(content)
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(file, "w") as target:
        for name in source.namelist():
            target.writestr(name, re.sub(rb"</f>.*?</c>", b"</f><v>2</v></c>", source.read(name)))
    assert read(file.getvalue())[0]["a"].iloc[-1] == 2
    assert not recwarn


@pytest.mark.parametrize("rows", ["0,summer", "1,x\n2,y\n3,summer", "0,total", "0,x\n0,sum"])
def test_record_is_not_mistaken_for_a_totals_row(read, rows):
    assert list(read(f"a,kind\n{rows}\n")[1]) == [row[2:] for row in rows.splitlines()]


def test_empty_field_between_tabs_is_a_missing_value(read):
    X, _ = read("\ta\tb\tkind\nr\t\t2\tx\ns\t1\t\ty\n")
    np.testing.assert_array_equal(X, [[np.nan, 2], [1, np.nan]])


@pytest.mark.parametrize("field_count", [5, 1000])
def test_text_columns_are_returned_as_text(read, monkeypatch, field_count):
    monkeypatch.setattr(reader, "BATCH_FIELD_COUNT", field_count)
    rows = ["1,5;NA;None;01;x", "NA;;Room 1.5;1;y", "2;male;Na;NA;x", "3; male ;1st;2;y"]
    X, _ = read("a;sex;note;site;kind\n" + "\n".join(rows), categorical=["site"])
    expected = {
        "a": [1.5, np.nan, 2, 3],
        "sex": [None, None, "male", "male"],
        "note": ["None", "Room 1.5", "Na", "1st"],
        "site": pd.Categorical(["01", "1", None, "2"]),
    }
    pd.testing.assert_frame_equal(X, pd.DataFrame(expected))


def test_parquet_text_and_dictionary_columns(read):
    frame = pd.DataFrame({"a": ["NA", None], "b": pd.Categorical(["1", "2"]), "c": ["u", None]})
    with pytest.warns(UserWarning, match="'a' is empty"):
        X, _ = read(pa.table(frame.assign(kind=[0, 1])))
    pd.testing.assert_frame_equal(X, frame[["b", "c"]])


def test_near_duplicate_categories_warn(read):
    with pytest.warns(UserWarning, match="'sex' .* 'Male' is nearly the earlier 'male'"):
        read("sex,kind\nmale,x\nMale,y\n")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[(text, f"'{text}") for text in ["=1+1", "+A1", "-1+1", "@SUM(A1)", " =1", "\t=1"]],
        *[(text, text) for text in ["-1", "+1.5e3", "-", "A+", "01", "NA", 'a,"b"\nc', "é"]],
        ("a;=1+1;", "a;'=1+1;"),
    ],
)
def test_formulas_are_escaped(text, expected):
    file = io.BytesIO()
    write_csv(file, [pa.table({text: [text], "n": [-0.1]})])
    rows = list(csv.reader(io.StringIO(file.getvalue().decode())))
    assert rows == [[expected, "n"], [expected, "-0.1"]]
