import csv
import gzip
import io
import math
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from auditor import AuditError, Ball, Integer, OneOf, Real, Records, mechanism
from auditor.spec.cases import settings_of
from auditor.spec.datasets import as_data, signature
from auditor.spec.mechanism import mechanism_of
from auditor.spec.record_types import record_type
from auditor.spec.table import Table

ANY = Real(-math.inf, math.inf)
PAIR = Real(-9, 9, shape=2)
PERSON = {"age": Integer(0, 120), "net_pay": Real(-10, 5000), "city": OneOf("Zürich", "Bern")}
CLEAN = "id,age,net_pay,city\na,34,1234.5,Zürich\nb,51,-2.25,Bern\n"
PEOPLE = {"age": [34, 51], "net_pay": [1234.5, -2.25], "city": ["Zürich", "Bern"]}
XY = {"x": ANY, "y": ANY}
STRAY_QUOTES = '"1"5,2', '1, "2"5', '"1" 5,2', '""5,2', '"1""5,2', '1,"2', '"1"".5"0,2'


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Gives a file's records as plain data, and their row numbers."""
    folder = tmp_path_factory.mktemp("tables")

    def from_content(content, record, **options):
        (folder / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        record = record_type(record)
        records, numbers = Table("t.csv", **options)._read(record, folder)
        drawn = record._random(np.random.default_rng(0), len(numbers))
        assert signature(records) == signature(drawn)
        assert record._contains(records)
        assert not isinstance(drawn, dict) or list(records) == list(drawn)
        return as_data(records), numbers.tolist()

    return from_content


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        *(CLEAN.replace(",", delimiter) for delimiter in (";", "\t", "|", " , ")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", ",\n")),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("age,net_pay,city", " AGE ,Net\u00a0Pay,City"),
        CLEAN.replace("1234.5", '"1,234.5"').replace("-", "−"),
        CLEAN.replace("1234.5", "1'234.5").replace("a,34", "a,34.0"),
        CLEAN.replace("Zürich", " ZU\u0308RICH"),
        CLEAN.replace("a,34", '"a\n""b"", c",34'),
        CLEAN.replace("51", ' "51" ').replace("Bern", '"Bern"\t').replace("a,", '5" disk,'),
        CLEAN.replace("Bern", "Bern,,") + ",,,\n\n",
        "city;net-pay;age\nZürich;1.234,5;34\nBern;-2,25;51",
        "city;net-pay;age\nZürich;1\u202f234,5;34\nBern;-225E-2;51",
    ],
)
def test_files_as_people_save_them_give_the_same_records(read, content):
    assert read(content, PERSON) == (PEOPLE, [2, 3])


@pytest.mark.parametrize(
    ("content", "numbers"),
    [
        ("Pay, by city; 2024\n\n" + CLEAN, [4, 5]),
        ("Rows,2,,\n,Details,,\n" + CLEAN, [4, 5]),
        ("sep=:\n" + CLEAN.replace(",", ":"), [3, 4]),
        (CLEAN.replace("\nb", "\n \n,,,\nb"), [2, 5]),
        (CLEAN.replace("\nb", "\n\ufeffid,age,net_pay,city\nb"), [2, 4]),
    ],
)
def test_rows_that_hold_no_record_are_still_counted(read, content, numbers):
    assert read(content, PERSON) == (PEOPLE, numbers)


@pytest.mark.parametrize(
    ("content", "record", "options", "expected"),
    [
        ("1.5\n2\n", ANY, {}, [1.5, 2]),
        ("weight\n1,5\n2,25\n", ANY, {}, [1.5, 2.25]),
        ("x\n1,5\n2,25\n", {"x": ANY}, {}, {"x": [1.5, 2.25]}),
        ("1,5\n2,25\n3\n", ANY, {}, [1.5, 2.25, 3]),
        ("1,5\n2,25\n", ANY, {"decimal": ","}, [1.5, 2.25]),
        ("Weights\n\nkg\n1,5\n2,5\n\n", ANY, {}, [1.5, 2.5]),
        ("x\r\r\n1\r\r\n2\r\r\n", ANY, {}, [1, 2]),
        ("# Survey, 2024\n# Bern\nkg\n1\n2\n", ANY, {}, [1, 2]),
        ("2024 survey\n\nage\n1\n2\n", ANY, {}, [1, 2]),
        ("x10,x9\n1,2\n", PAIR, {}, [[2, 1]]),
        (",kg\n0,7\n1,8\n", ANY, {}, [7, 8]),
        (",0,1\n0,7,8\n1,5,6\n", PAIR, {}, [[7, 8], [5, 6]]),
        ('"";"kg"\n"a";7,5\n"b";8\n', ANY, {}, [7.5, 8]),
        ("1,5\n2,6\n", PAIR, {}, [[1, 5], [2, 6]]),
        ("1,5;2,5\n3,5;4,5\n", PAIR, {}, [[1.5, 2.5], [3.5, 4.5]]),
        ("Points\n\n1,5\n2,6\n", PAIR, {}, [[1, 5], [2, 6]]),
        ("Points,\na,b\n1,5\n", PAIR, {}, [[1, 5]]),
        ("Age\nid,age\n7,34\n", {"age": ANY}, {}, {"age": [34]}),
        ("a,b,c\n1,2,3\n", ANY, {"columns": "B"}, [2]),
        ("a,b,c\n1,2,3\n", PAIR, {"columns": ["c", "a"]}, [[3, 1]]),
        ("a,b,y\n1,2,3\n", {"X": PAIR, "y": ANY}, {"columns": {"X": ["b", "a"]}},
         {"X": [[2, 1]], "y": [3]}),
        ("x,X\n1,2\n", {"X": ANY, "x": ANY}, {}, {"X": [2], "x": [1]}),
        ("x1,X2,x3\n1,2,3\n", {"x": PAIR, "x3": ANY}, {}, {"x": [[1, 2]], "x3": [3]}),
        ("# x,y\n1.234,2\n", XY, {}, {"x": [1.234], "y": [2]}),
        ("x;y\n1.234;2,5\n", XY, {}, {"x": [1234], "y": [2.5]}),
        ("x;y\n1.234;0.125\n", XY, {}, {"x": [1.234], "y": [0.125]}),
        ("x\n1,234\n", ANY, {"decimal": "."}, [1234]),
        ("x\n1,234\n", ANY, {"decimal": ","}, [1.234]),
        ("TRUE\nfalse\n1.0\n", Integer(0, 1), {}, [1, 0, 1]),
        ("ill\nyes\n0\n", OneOf(False, True), {}, [True, False]),
        ("a,b\n0,1\n1,0\n", OneOf((0, 1), (1, 0)), {}, [[0, 1], [1, 0]]),
        ("a,b\n0.5,-0.5\n", Ball(1, 2), {}, [[0.5, -0.5]]),
        ("1,2,3,4\n", Real(0, 9, shape=(2, 2)), {}, [[[1, 2], [3, 4]]]),
        ("NA\na\nA\n", OneOf("NA", "a", "A"), {}, ["NA", "a", "A"]),
        ("ill\nill\nwell\n", {"ill": OneOf("ill", "well")}, {}, {"ill": ["ill", "well"]}),
        ("вес\n7\n".encode("cp1251"), {"вес": ANY}, {"encoding": "cp1251"}, {"вес": [7]}),
        ("1\n2\n3\n6\n", ANY, {}, [1, 2, 3, 6]),
        ("mark,x\naverage,1\ngood,5\naverage,2\n", ANY, {"columns": "x"}, [1, 5, 2]),
    ],
)  # fmt: skip
def test_columns_and_values_are_read_as_meant(read, content, record, options, expected):
    assert read(content, record, **options)[0] == expected


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("pattern", ["x{}", "X_{}", "x[{}]", "x.{}", "x {}", "x{:02}"])
def test_a_vector_takes_numbered_columns_in_numeric_order(read, pattern, first):
    order = sorted(range(12), key=str)
    header = ",".join(pattern.format(first + at) for at in order)
    content = f"{header}\n{','.join(map(str, order))}\n"
    assert read(content, {"x": Real(0, 11, shape=12)})[0] == {"x": [list(range(12))]}


@pytest.mark.parametrize(
    ("content", "record", "row", "words"),
    [
        (CLEAN.replace("a,34", "a,"), PERSON, 2, "column 'age' is empty"),
        (CLEAN.replace("51", "121"), PERSON, 3, r"'121', which is outside Integer\(low=0, high=12"),
        (CLEAN.replace("51", "51.5"), PERSON, 3, "not a whole number"),
        (CLEAN.replace("Bern", "Basel"), PERSON, 3, "'Basel', which is none of 'Bern', 'Zürich'"),
        (CLEAN.replace("net_pay", "netpai"), PERSON, 1, "has 'id', 'age'.*mean 'netpai'"),
        (CLEAN.replace("id", "age"), PERSON, 1, r"'age' \(column 1\) and 'age' \(column 2\)"),
        (CLEAN.replace("\nb", '\n"b') + 'c,1,2,"Bern"\n', PERSON, 3, "opens a quote"),
        *((f"x,y\n1,2\n{row}\n", XY, 3, "after its closing quote") for row in STRAY_QUOTES),
        ('x;y;note\n"1";"2";"a" b\n', XY, 2, "after its closing quote"),
        ('"1"5\n2\n', ANY, 1, "after its closing quote"),
        ('x\n1,5\n"2"5\n', ANY, 3, "after its closing quote"),
        (CLEAN + "Total,85,1232.25,Bern\n", PERSON, 4, "starts with 'Total'"),
        (CLEAN + "Source: payroll\n", PERSON, 4, "has 1 cell.*footer"),
        ("id,x\na,1\nSubtotal,1\nb,2\n", {"x": ANY}, 3, "starts with 'Subtotal'"),
        ("id,x\na,5\nb,-2\n,3\n", {"x": ANY}, 4, "sum of the rows above"),
        ("x,y\n1,2\n3,4\n5,6\n9,12\n", XY, 5, "sum of the rows above"),
        ("x,y\n1,2\nTotal,2\n", XY, 3, "total or a footer"),
        ("x,y\nkg,cm\n1,2\n", XY, 2, "units"),
        ("x,y\n-,-\n1,2\n", XY, 2, "units"),
        ("1,2\nx,y\n3,4\n", XY, 1, "above the header"),
        ("1,2\n3,4\n", XY, 1, "has no header"),
        ("x y\n1 2\n", XY, 1, "separated by commas"),
        ("x,y\n1,NA\nnan,2\n3,\n", XY, 2, "'y' holds 'NA'.*missing.*2 more bad values"),
        ("x,y\n1,-inf\n", XY, 2, "not finite"),
        ("x,y\n1,1e999\n", XY, 2, "not finite"),
        *((f"x;y\n1;{cell}\n", XY, 2, "not a number") for cell in ("1_0", "10²", "5%", "1 23")),
        ("x,y\n1,5,2\n3,5,4\n", XY, 2, "has 3 cells.*decimal comma.*1 more row"),
        ("x,y,note\n1,2,\n1,5,2,\n", XY, 3, "has 4 cells"),
        ("x;y\n1;2\n1.234;2\n", XY, 3, "'1.234' may be 1.234 or 1234.*decimal="),
        ('x,y\n"1,234",2\n', XY, 2, "'1,234' may be 1234 or 1.234.*decimal="),
        ("x;y\n1,5;2\n1.5;2\n", XY, 3, "decimal comma, and row 2 has '1,5'"),
        ("x\n1\n", {"X": ANY, "x": ANY}, 1, "no column 'X'"),
        ("A B\n1\n", {"a_b": ANY, "ab": ANY}, 1, "matches both"),
        ("x1,x3\n1,2\n", {"x": PAIR}, 1, "takes 2 columns.*'x1', 'x3'"),
        ("x1,x2,x3\n1,2,3\n", {"x": PAIR}, 1, "takes 2 columns"),
        ("a,b\n1,2\n", {"x": PAIR}, 1, "no columns 'x1' to 'x2'"),
        ("a,b\n1,2\n", ANY, 1, r"2 columns \('a', 'b'\).*columns="),
        ("x\n1,5\n2,5\n", PAIR, 1, "has 1 column"),
        ('"x"\n"1",5\n"2",7\n', ANY, 2, "has 2 cells"),
        ("a,3\nb,4\n", ANY, None, "2 columns.*Add a header"),
        ("34,1\n51,0\n", ANY, None, "one number or several columns.*decimal="),
        ("0,1\n0.5,0.25\n", PAIR, 1, "pandas"),
        ("NA\n1\n", ANY, 1, "missing value"),
        ("12 kg\n1\n", ANY, 1, "not a number"),
        ("1,oops\n2,3\n", PAIR, 1, "column 2 holds 'oops'"),
        ("x\nunknown\n1\n", ANY, 2, "'unknown'.*If this row is the header"),
        ("x\n1\n\n2\n", ANY, 3, "may be a missing value"),
        ('x\n1\n""\n', ANY, 3, "is empty"),
        ("a,b\n3,4\n", Ball(1, 2), 2, "of norm 5.0, which is outside Ball"),
        ("a,b\n1,1\n", OneOf((0, 1), (1, 0)), 2, "'1', '1', which is outside OneOf"),
        ("ill\n2\n", OneOf(False, True), 2, "outside OneOf"),
        ("вес\n7\n".encode("cp1251"), {"вес": ANY}, 1, "Windows-1252.*encoding="),
        (b"\xef\xbb\xbfx\n1\n\xe9\n", ANY, 3, "'é', which is not a number.*Windows-1252"),
        (b"x\n1\n\x81\n", ANY, 3, "not valid Windows-1252.*encoding="),
        ("34,1\n51,\n", ANY, None, "one number or several columns"),
        ("1,2\n\nx,y\n3,4\n", XY, 1, "above the header"),
        ("a,b\n0,1\n0,0\n1,1\n2,0\n1,0\n", Ball(1, 2), 4, "'1', '1', of norm 1.41"),
        ("", ANY, None, "file is empty"),
        ("x,y\n\n", XY, None, "no records"),
        (bytes(range(256)), ANY, None, "binary data"),
    ],
)
def test_a_bad_file_is_refused_at_its_row(read, content, record, row, words):
    with pytest.raises(AuditError, match=words) as caught:
        read(content, record)
    assert caught.value.location.endswith(f"t.csv:{row}" if row else "t.csv")


@pytest.mark.parametrize(
    ("path", "words"),
    [("book.xlsx", "workbook"), (".", "folder"), ("boko.xlsx", "no such file.*mean 'book.xlsx'")],
)
def test_a_path_to_no_csv_file_is_refused(tmp_path, path, words):
    with zipfile.ZipFile(tmp_path / "book.xlsx", "w") as book:
        book.writestr("xl/workbook.xml", "<workbook/>")
    table = Table(path)
    with pytest.raises(AuditError, match=words):
        table._read(ANY, tmp_path)


@pytest.mark.parametrize(
    ("record", "columns", "words"),
    [
        (ANY, {"x": "a"}, "no named fields"),
        (XY, ["a", "b"], "must be a dict"),
        (XY, {"a": "x"}, "fields are 'x', 'y'"),
        (PAIR, ["a", "b", "c"], "lists 3 names"),
    ],
)
def test_columns_must_fit_the_record(read, record, columns, words):
    with pytest.raises(AuditError, match=words):
        read("a,b,c\n1,2,3\n", record, columns=columns)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("path", value) for value in ("", [1, 2])),
        *(("columns", value) for value in (0, [], {"x": [1]})),
        *(("encoding", value) for value in ("utf-9", "hex", 8)),
        ("decimal", ";"),
        ("show_values", "no"),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(AuditError, match=name):
        Table(**{"path": "t.csv", name: value})


@settings(max_examples=150)
@given(
    rows=st.lists(
        st.tuples(
            st.text("ab é,;|\t\n\"'", max_size=6),
            st.floats(allow_nan=False, allow_infinity=False),
            st.integers(1000, 1999),  # In so narrow a range, no row is the total of the others.
            st.sampled_from(["Zürich", "a, b", 'c; "d"']),
        ),
        min_size=1,
        max_size=6,
    ),
    delimiter=st.sampled_from(",;\t|"),
    mark=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    end=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from([[], [["Survey, 2024"], []]]),
)
def test_written_records_are_read_back(read, rows, delimiter, mark, encoding, end, quoting, title):
    rows = [("", 0.5, 1000, "Zürich"), *rows][::-1]  # 0.5 settles the decimal mark.
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=end, quoting=quoting)
    writer.writerows([*title, ["note", "X", "Count ", "city"]])
    writer.writerows((note, repr(x).replace(".", mark), *rest) for note, x, *rest in rows)
    record = {"x": ANY, "count": Integer(0, 2000), "city": OneOf("Zürich", "a, b", 'c; "d"')}
    records, numbers = read(text.getvalue().encode(encoding), record)
    assert records == {name: [row[at] for row in rows] for at, name in enumerate(record, 1)}
    assert numbers == [len(title) + 2 + at for at in range(len(rows))]


@pytest.mark.parametrize("text", ["a", "7", "_", "a, b; ", 'a ""b""\n'])
def test_a_long_cell_in_an_unused_column_is_read_and_the_limit_is_put_back(read, text):
    limit, cell = csv.field_size_limit(), text * (140_000 // len(text)) + "z"
    assert read(f'x,note,y\n1,"{cell}",2\n3,,4\n', XY) == ({"x": [1, 3], "y": [2, 4]}, [2, 3])
    with pytest.raises(AuditError, match=r"^.{,500}$"):
        read(f'x,y\n1,"{cell}"\n', XY)
    assert csv.field_size_limit() == limit


def test_a_title_may_go_on_after_a_quote(read):
    assert read('"Pay" survey\n\nx,y\n1,2\n', XY)[0] == {"x": [1], "y": [2]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1", [1]),
        ("é\n1\n", [1]),
        ("€\n–2\n", [-2]),
        ("1\u00a0234\n2\u00a0345\n", [1234, 2345]),
        pytest.param("0\n" * 110_000 + "1\u00a0234\n", [0] * 110_000 + [1234], id="late"),
    ],
)
def test_one_character_is_enough_to_tell_the_encoding(read, text, expected, encoding):
    assert read(text.encode(encoding), ANY)[0] == expected


def test_a_byte_order_mark_does_not_turn_a_record_into_a_header(read):
    appended = "1\n".encode("utf-8-sig") + "2\u00a0345\n".encode("cp1252")
    assert read(appended, ANY)[0] == [1, 2345]


def test_a_record_that_equals_a_header_of_numbers_is_not_dropped(read):
    with pytest.raises(AuditError, match="a record, or the header again"):
        read("0,1\n1,1\n0,1\n", PAIR, columns=["0", "1"])


def test_an_archive_is_refused_whatever_encoding_is_given(read):
    with pytest.raises(AuditError, match="binary data"):
        read(gzip.compress(CLEAN.encode(), mtime=0), PERSON, encoding="latin-1")


def test_an_unquoted_cell_may_be_long(read):
    assert read(f"x,note,y\n1,{'a' * 140_000},2\n", XY)[0] == {"x": [1], "y": [2]}


@pytest.fixture(params=["dict", "pandas", "polars"])
def frame_of(request):
    """Makes each kind of frame from a dict of lists."""
    if request.param == "polars":
        return pytest.importorskip("polars").DataFrame
    return {"dict": dict, "pandas": pd.DataFrame}[request.param]


def read_frame(frame, record, **options):
    record = record_type(record)
    records, numbers = Table(frame, **options)._from(Path("elsewhere"))._read(record, Path())
    assert signature(records) == signature(record._random(np.random.default_rng(0), len(numbers)))
    return as_data(records), numbers.tolist()


def test_a_frame_gives_the_records_and_row_numbers_of_its_file(read, frame_of):
    columns = pd.read_csv(io.StringIO(CLEAN.replace("net_pay", "Net Pay"))).to_dict("list")
    assert read_frame(frame_of(columns), PERSON) == read(CLEAN, PERSON) == (PEOPLE, [2, 3])


@pytest.mark.parametrize(
    ("text", "record"),
    [
        (",a,b,\n0,1,2,\n1,3,-4,\n", PAIR),
        ("x2,y,x1\n1,2,3\n", {"x": PAIR, "y": ANY}),
        ("smokes,adult\nyes,True\nno,False\n", {"smokes": Integer(0, 1), "adult": OneOf(0, 1)}),
        ("grade\n1\n2\n", OneOf("1", "2", "none")),
    ],
)
def test_what_pandas_reads_from_a_file_is_read_as_the_file_is(read, text, record):
    assert read_frame(pd.read_csv(io.StringIO(text)), record) == read(text, record)


def test_a_frames_floats_are_exact_and_no_row_is_taken_for_a_total(frame_of):
    values = [0.1 + 0.2, 1 / 3, 5e-324, 1.234, *map(float, range(7))]
    values.append(sum(values))
    frame = frame_of({"note": ["Total"] * len(values), "x": values})
    assert read_frame(frame, ANY, columns="x")[0] == values


def test_a_column_may_hold_vectors(frame_of):
    vectors = [[1.0, 2.0], [3.0, 4.5]]
    for frame in frame_of({"v": vectors}), {"v": np.array(vectors, np.float32)}:
        assert read_frame(frame, {"x": PAIR}, columns={"x": "v"})[0] == {"x": vectors}
        assert read_frame(frame, PAIR)[0] == vectors


@pytest.mark.parametrize(
    ("values", "kind", "words"),
    [
        ([1.0, None, None], ANY, "missing value .* 1 more bad value"),
        ([1.0, math.nan], ANY, "missing value"),
        (["none", None], OneOf("none", "some"), "missing value"),
        ([1.0, math.inf], ANY, "not finite"),
        ([1.0, 9.5], Real(0, 9), "'9.5', which is outside Real"),
        ([1.0, 2.5], Integer(0, 9), "not a whole number"),
        (["1", "1,500"], ANY, "'1,500', which is not a number"),
        (["a", "c"], OneOf("a", "b"), "none of 'a', 'b'"),
        ([[0.0, 1.0], [1.0, 1.0]], Ball(1, 2), "of norm 1.41"),
        ([[0.0, 1.0], [1.0], [1.0, 0.0]], PAIR, r"shape \(1,\), but the others have shape \(2,\)"),
        ([[0.0, 1.0], None], PAIR, "no vector"),
    ],
)
def test_a_bad_value_in_a_frame_is_named_by_its_row(frame_of, values, kind, words):
    with pytest.raises(AuditError, match=rf"^in row 3 of the Table's \w+ \(position 1,.*{words}"):
        read_frame(frame_of({"x": values}), {"x": kind})


@pytest.mark.parametrize(
    ("frame", "options", "words"),
    [
        ({"x": [1, 2], "y": [3]}, {}, "row 3 .* column 'y' has no value"),
        ({"x": [1], "yy": [3]}, {"columns": {"y": "yyy"}}, "no column 'yyy'.*Did you mean 'yy'"),
        ({"x": [1], "y": 731}, {}, "column 'y' is of type int"),
        ({"x": [], "y": []}, {}, "holds no records"),
        ({"x": [1], "y": [2]}, {"decimal": ","}, "decimal is for reading a file"),
        ({"x": [1], "y": np.ma.masked_all(1)}, {}, "missing value"),
        ({"x": [1], "y": np.array(["2024-01-01"], "datetime64[ns]")}, {}, "not a number"),
        (pd.DataFrame({"x": [1], "y": pd.array([None], "Int64")}), {}, "missing value"),
        (pd.DataFrame([[1, 2, 3]], columns=["x", "y", "y"]), {}, "Rename all but one"),
        (pd.DataFrame([[731, 731]]), {}, "no column 'x'. The header has '0', '1'"),
        (pd.Series([731]), {}, "not a value of type Series"),
    ],
)
def test_a_frame_that_does_not_fit_is_refused(frame, options, words):
    with pytest.raises(AuditError, match=words) as raised:
        read_frame(frame, XY, **options)
    assert "731" not in str(raised.value)


def test_a_matrix_is_not_rearranged_to_fit():
    with pytest.raises(AuditError, match=r"shape \(3, 2\), but .* takes \(2, 3\)"):
        read_frame({"x": np.zeros((1, 3, 2))}, Real(0, 1, shape=(2, 3)))


def test_a_table_keeps_its_own_copy_and_shows_none_of_it():
    columns = {"x": [[1.0, 2.0]], "y": np.array([731.0])}
    table = Table(columns)
    columns["x"][0][0] = columns["y"][0] = 0.0
    records, _ = table._read(record_type({"x": PAIR, "y": ANY}), Path())
    assert as_data(records) == {"x": [[1.0, 2.0]], "y": [731.0]}
    assert (repr(table), table.path) == ("Table(<dict of 1 row>)", None)


def test_a_frame_of_the_wrong_size_is_called_by_its_kind():
    table = Table(pd.DataFrame({"x": [1, 2]}))
    model = mechanism(data=Records(ANY, 3), dataset=table)(lambda data: data.sum())
    with pytest.raises(AuditError, match="the Table's DataFrame holds 2 records"):
        settings_of([mechanism_of(model)], {})
