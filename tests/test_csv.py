"""CSV as people save it gives the clean rows, or a message that names the line and the fix."""

import csv
import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hdmv.io import csv_source
from hdmv.io.readers import open_source

ROWS = [[1.5, -2.25, 30], [4.5, 5.75, 10], [-7.5, 8.5, 90], [0.5, 1.25, 20], [3.5, 2.5, 70]]
BODY = "".join(f"{a},{b},{c}\n" for a, b, c in ROWS)
CLEAN = "a,b,c\n" + BODY


def with_column(name, values, last=False):
    pairs = zip([name, *values], CLEAN.splitlines(), strict=True)
    return "".join(f"{line},{cell}\n" if last else f"{cell},{line}\n" for cell, line in pairs)


@pytest.fixture(params=[7, 2**20], ids=["tiny pieces", "one piece"])
def read(request, tmp_path, monkeypatch):
    monkeypatch.setattr(csv_source, "_PIECE_BYTES", request.param)

    def read(text, **options):
        (tmp_path / "x.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        source = open_source(tmp_path / "x.csv", **options)
        return source.read(slice(None)), source

    return read


SAVED = {
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "byte-order mark": "\ufeff" + CLEAN,
    "no last newline": CLEAN.rstrip(),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "semicolons": CLEAN.replace(",", ";"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": CLEAN.replace(",", "    "),
    "spaces": CLEAN.replace(",", " , "),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n") + "  \n",
    "title": "Survey of 2024\n\n" + CLEAN,
    "padded title": "Survey,,\nRun,12,\n,,\n" + CLEAN,
    "comments": "# made by a logger, v2\n# a,b,c\n" + BODY,
    "bare separators below": CLEAN + ",,\n,,\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators in rows": "a,b,c\n" + BODY.replace("\n", ",\n"),
    "quoted": "".join(f'"{line}"\n'.replace(",", '","') for line in CLEAN.splitlines()),
    "minus sign": CLEAN.replace("-", "\u2212"),
    "id": with_column("id", [7, 3, 900, 4, 12]),
    "id last, as floats": with_column("PatientID", [7.0, 3.0, 3.0, 4.0, 1.0], last=True),
    "text id": with_column("name", "vwxyz"),
    "padded id": with_column("code", ["007", "012", "003", "110", "020"]),
    "row numbers": with_column("t", range(1, 6)),
    "pandas index": with_column("", [0, 5, 2, 3, 9]),
    "repeating pandas index": with_column("", [0.5, 1, 0.5, 1, 0]),
    "dressed id": with_column("id", ["#1", "#7", "#3", "#9", "#4"]),
    "R row names": with_column("", "vwxyz")[1:],
    "dates": with_column("day", [f"2024-01-0{i}" for i in range(1, 6)]),
    "dates as numbers": with_column("Date", [45352, 45352, 45360, 45353, 45354]),
    "lines in quotes": with_column("note", ['"x\n1,2,y"', '5" nail', "", '"a,""b"""', "z"], True),
}


@pytest.mark.parametrize("form", SAVED)
def test_saved_forms_give_the_clean_rows(form, read):
    values, source = read(SAVED[form])
    assert_array_equal(values, ROWS)
    assert source.columns == ["a", "b", "c"]


@pytest.mark.parametrize(
    "text",
    [BODY, "\ufeff" + BODY, BODY.replace(",", ", "), "Survey,,\n,,\n" + BODY, "0,1,2\n" + BODY],
)
def test_files_with_no_names_keep_every_row(text, read):
    values, source = read(text)
    assert_array_equal(values, ROWS)
    assert source.columns is None


def test_choices_are_reported(read):
    _, source = read("Survey\n" + with_column("id", range(5)).replace("\n2,", "\n\n2,"))
    assert source.notes == (
        "Skipped line 1, above the table: 'Survey'.",
        "Read the columns 'a', 'b', 'c'.",
        "Left out 'id': identifiers.",
        "Skipped blank lines: 5.",
    )


RISING = "t,a\n" + "".join(f"{i * i + 3},{i % 3}.5\n" for i in range(12))
REFUSED = {
    "Line 7 .* 2 fields": CLEAN + "1,2\n",
    "Line 7 .* 4 fields": CLEAN + "1,2,3,4\n",
    "Line 1 .*--skip-lines 1": "1,2\n" + BODY,
    "Line 3 .*'oops' in column 'b'.*--missing": CLEAN.replace("5.75", "oops"),
    "Line 7 .*'a' in column 'a'": CLEAN + CLEAN,
    "Line 2 .*'cm'": "a,b,c\ncm,kg,s\n" + BODY,
    "Line 2 .*'30%'": CLEAN.replace("0\n", "0%\n"),
    "Line 1 .*--no-header": BODY.replace("1.5", "x", 1),
    "Line 1 .*'400,410,420,430'": "400,410,420,430\n" + BODY.replace("\n", ",1\n"),
    "Line 2 .*'1,234'.*decimal=": "a;b\n1,234;5\n2,500;7\n",
    "Line 2 .*'1.234'.*decimal=": "a;b\n1.234;5\n2.500;7\n",
    "Line 3 .*'2.5'": "a;b\n1,5;5\n2.5;7\n",
    "Line 2 .*one number or two": "a\n1,5\n2,25\n",
    "Line 3 .*quotation mark": with_column("note", ["v", '"w', "x", "y", "z"], last=True),
    "Line 3 .*join 3 rows": with_column("note", ["v", '"w', "x", 'y"', "z"]),
    "Line 2 .*join 2 rows": with_column("note", ['"', '"', "x", "y", "z"], last=True),
    "Line 1 .*quotation mark": '"Survey" of 2024\n' + CLEAN,
    "Line 2 .*--skip-lines": "Survey, made in May, by Ann\n" + CLEAN,
    "Line 1 .*'1,2,3'.*--no-header": "1,2,3\n" + BODY,
    "Line 1 .*'n.d.,n.d.,3'.*--no-header": "n.d.,n.d.,3\n" + BODY,
    "Line 1 .*'-,-,-'.*--no-header": "-,-,-\n" + BODY,
    "Line 2 .*'-' in column 'b'": "a,b\n" + "1.5,-\n" * 250 + "2.5,7\n",
    "Line 252 .*'1.234'.*decimal=": "a;b\n" + "7;5\n" * 250 + "1.234;5\n",
    "Line 7 .*'Total'": with_column("name", "vwxyz") + "Total,2.5,15.75,220\n",
    "Line 7 .*'Mean'": with_column("name", "vwxyz") + "Mean,1,2,3\nSD,1,1,1\nSource,,,\n",
    "last row .* is the sum": "a,b,c\n" + BODY * 50 + "125,787.5,11000\n",
    "'b' .*'n.d.' in its first rows": "a,b\n" + "1.5,n.d.\n" * 250 + "2.5,7\n",
    "Line 7 .*'1,234'.*groups thousands": CLEAN + '1,2,"1,234"\n',
    "Line 1 .*--encoding": CLEAN.replace("a", "µ").encode("cp1252"),
    "rising whole numbers": RISING,
    "no rows of data": "a,b,c\n",
    "no rows": "",
}


@pytest.mark.parametrize("message", REFUSED)
def test_doubtful_files_are_refused_with_the_cause(message, read):
    with pytest.raises(ValueError, match=message):
        read(REFUSED[message])


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a;b\n1,234;5\n", {"decimal": ","}, [[1.234, 5]]),
        ("a;b\n1,234;5\n", {"decimal": "."}, [[1234, 5]]),
        ("a;b\n1.234,5;5\n", {}, [[1234.5, 5]]),
        ("a\n1,5\n2,25\n", {"decimal": ","}, [[1.5], [2.25]]),
        ("400nm,410nm\n1,2\n5,3\n", {}, [[1, 2], [5, 3]]),
        ("a;b\n" + "7;5\n" * 250 + "1,234;0,5\n", {}, [[7, 5]] * 250 + [[1.234, 0.5]]),
        ('a,b\n"1,234,567",Null\n2.5,\\N\n3,4\n', {}, [[1234567, np.nan], [2.5, np.nan], [3, 4]]),
        ("400,410\n1,2\n", {"header": True}, [[1, 2]]),
        ("0,1\n7,2\n", {"header": False}, [[0, 1], [7, 2]]),
        ("a,b,c\ncm,kg,s\n" + BODY, {"skip_lines": 2}, ROWS),
        (
            "a,b\n?,2\n-999.0,NA\n3,\n",
            {"missing": "?,-999"},
            [[np.nan, 2], [np.nan] * 2, [3, np.nan]],
        ),
        ("a,b\n,\n3,4\n", {}, [[np.nan] * 2, [3, 4]]),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}, ROWS),
        (CLEAN.replace(",", ":"), {"delimiter": ":"}, ROWS),
        (with_column("id", range(5)), {"columns": "c,id"}, [[r[2], i] for i, r in enumerate(ROWS)]),
        (RISING, {"columns": "1:"}, [[i % 3 + 0.5] for i in range(12)]),
        ("sample,400,410,420,430\nx,1,5,2,3\ny,4,2,6,1\n", {}, [[1, 5, 2, 3], [4, 2, 6, 1]]),
    ],
)
def test_options_settle_the_doubt(text, options, expected, read):
    assert_array_equal(read(text, **options)[0], expected)


def test_an_error_far_down_names_its_line(read):
    with pytest.raises(ValueError, match=r"Line 503 .*'n\.d\.'"):
        read("a,b,c\r\n\r\n" + BODY.replace("\n", "\r\n") * 100 + "1,n.d.,3\r\n")


@pytest.mark.parametrize("seed", range(12))
def test_what_the_csv_module_writes_is_read_back(seed, read):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((30, 3)) * 10.0 ** rng.integers(-9, 9, 3)
    values[rng.random(values.shape) < 0.1] = np.nan
    text, delimiter = io.StringIO(), ",;\t|"[seed % 4]
    writer = csv.writer(text, delimiter=delimiter, quoting=seed % 2)
    writer.writerow(["x", "note", "y", "z"])
    for x, y, z in values.tolist():
        writer.writerow([x, "note " + "".join(rng.choice(list('ab,;"\n\t1'), 5)), y, z])
    assert_array_equal(read(text.getvalue())[0], values)
