"""Tables and questions files as people, Windows and spreadsheets save them, and the tables that are written."""

import csv
import json
import subprocess
import sys
import zipfile
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from oneread.launcher.tables import workbook_writing
from oneread.launcher.tables.questions import read_questions
from oneread.launcher.tables.reading import open_table
from oneread.launcher.tables.requests import TableRequests
from oneread.launcher.tables.table import Column, TableError
from oneread.launcher.tables.writing import TableWriter

CLEAN = 'id,subject,body\n007,Köln,"One, two;\nthree"\n008,"A ""B""",€5\n009,Hi,Bye\n'
GRID = [["id", "subject", "body"], ["007", "Köln", "One, two;\nthree"], ["008", 'A "B"', "€5"], ["009", "Hi", "Bye"]]
SEMICOLONS = 'id;subject;body\n007;Köln;"One, two;\nthree"\n008;"A ""B""";€5\n009;Hi;Bye\n'
NASTY = ["=1+1", " padded ", "a\0b\x1bc\r\nd", "_x000D_", "_x005F_", "<r>x</r>", "http://a.example", "😀", "x" * 32_767]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="t.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def grid_of(path, **flags):
    table = open_table(path, **flags)
    rows = list(table.rows())
    assert len(table) == len(rows)
    assert [row.problem for row in rows if row.problem] == []
    return [table.columns, *(row.cells for row in rows)]


def requests_of(path, **flags):
    return [line.content for line in TableRequests(open_table(path, **flags), {}).lines()]


def copy(source, target):
    table = open_table(source)
    TableWriter(target, table.layout).write(row.values for row in table.rows())
    return target


SAME_AS_CLEAN = {
    "semicolons": SEMICOLONS,
    "tabs": 'id\tsubject\tbody\n007\tKöln\t"One, two;\nthree"\n008\tA "B"\t€5\n009\tHi\tBye\n',
    "sep line": "\ufeffsep=;\r\n" + SEMICOLONS,
    "UTF-8 mark before a quote": '\ufeff"id"' + CLEAN[2:],
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "Windows line ends and Ctrl-Z": CLEAN.replace("\n", "\r\n") + "\x1a",
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "empty rows": "\n,,\n" + CLEAN.replace("\n00", "\n\n,,\n  \n00") + ",,\n\n",
    "empty columns": ',id,,subject,body,,\n,007,,Köln,"One, two;\nthree",,\n,008,,"A ""B""",€5\n,009,,Hi,Bye,,,,',
    "spaces": 'id , subject, body\n007, Köln, "One, two;\nthree"\n008, "A ""B""", €5\n009, Hi, Bye\n',
}


@pytest.mark.parametrize("name", SAME_AS_CLEAN)
def test_a_file_saved_another_way_makes_the_same_requests(saved, name):
    assert grid_of(saved(CLEAN)) == GRID
    assert requests_of(saved(SAME_AS_CLEAN[name], "T.CSV")) == requests_of(saved(CLEAN))


@pytest.mark.parametrize(
    ("content", "grid"),
    [
        ("a;b\n1,5;x, y\n2,5;z, w\n", [["a", "b"], ["1,5", "x, y"], ["2,5", "z, w"]]),
        ("a,b\n1,x;y;z\n2,p;q;r\n", [["a", "b"], ["1", "x;y;z"], ["2", "p;q;r"]]),
        ("a;Name, first;c\n1;x;y\n2;z;w\n", [["a", "Name, first", "c"], ["1", "x", "y"], ["2", "z", "w"]]),
        ("Name, first;b\nDoe, J;x\nRoe, K;y\n", [["Name, first", "b"], ["Doe, J", "x"], ["Roe, K", "y"]]),
        ("a,b\tc\nu,v\tw\nx,y\tz\n", [["a,b", "c"], ["u,v", "w"], ["x,y", "z"]]),
        ("a, 1;b, 2\n1,5;2,5\n3,5;4,5\n", [["a, 1", "b, 2"], ["1,5", "2,5"], ["3,5", "4,5"]]),
        ("a,Q1,2026-03\nx,1,2\ny,3,4\n", [["a", "Q1", "2026-03"], ["x", "1", "2"], ["y", "3", "4"]]),
        ('text\nYes, sir\nNo; not\n"A,\nb"\nFine\n', [["text"], ["Yes, sir"], ["No; not"], ["A,\nb"], ["Fine"]]),
        ("a,b,c\nx\ny,z\nu,v,w\n", [["a", "b", "c"], ["x", "", ""], ["y", "z", ""], ["u", "v", "w"]]),
        ("a,a,a_2,\nw,x,y,z\n", [["a", "a_3", "a_2", "column_4"], ["w", "x", "y", "z"]]),
        ("a,,c\nw,x,y\nt,u,v\n", [["a", "column_2", "c"], ["w", "x", "y"], ["t", "u", "v"]]),
        (",text\n0,x\n1,y\n", [["column_1", "text"], ["0", "x"], ["1", "y"]]),
        ("0,1\nx,y\n", [["0", "1"], ["x", "y"]]),
        ("name,2025\nx,1\ny,2\n", [["name", "2025"], ["x", "1"], ["y", "2"]]),
        ('a,b\n1,"Now" she said\n2,5" disk\n', [["a", "b"], ["1", '"Now" she said'], ["2", '5" disk']]),
        ('a,b\n"x, y" ,"z" \nv,w\n', [["a", "b"], ["x, y", "z"], ["v", "w"]]),
        ('a\tb\n1\t"Open\n2\tx\n3\ty\n', [["a", "b"], ["1", '"Open'], ["2", "x"], ["3", "y"]]),
        (f"a,b\n1,{'x' * 200_000}\0\n", [["a", "b"], ["1", "x" * 200_000 + "\0"]]),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_an_awkward_file_is_read_as_it_was_meant(saved, content, grid):
    assert grid_of(saved(content)) == grid


@pytest.mark.parametrize(
    ("title", "table"),
    [
        ("Tickets\n", CLEAN),
        ("Tickets,,\n,,\n", CLEAN),
        ("Tickets, March\n", CLEAN),
        ("Tickets, March, all teams\n", CLEAN),
        ("Tickets, March\n\n", SEMICOLONS),
        ('"Tickets" export\n', CLEAN),
        ("Exported,2026-03-01,\nBy,Ann,\nTeam,All,\nRegion,EU,\nStatus,Open,\n", CLEAN),
        ("Ticket,,Text\n", CLEAN),
        ("Exported,2026-03-01\n", "subject,body\nHi,Bye\nSo,Long\n"),
        ("Ticket export\n", "text\nIt broke\nPay me\n"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_title_is_never_taken_for_the_header(saved, title, table):
    header_row = title.count("\n") + 1
    with pytest.raises(TableError, match=f"--header-row with the header's number, which may be {header_row},"):
        open_table(saved(title + table))
    assert grid_of(saved(title + table), header_row=header_row) == grid_of(saved(table))


def test_another_encoding_is_named_even_late_in_a_file(saved):
    content = "a,b\n" + "x,y\n" * 5000 + "Köln,€5\n"
    with pytest.raises(TableError, match=r"K\\xf6ln.*--encoding"):
        open_table(saved(content.encode("cp1252")))
    assert grid_of(saved(content.encode("cp1252")), encoding="cp1252")[-1] == ["Köln", "€5"]


def test_the_encoding_flag_leaves_files_in_utf8_alone(saved, tmp_path):
    saved("Köln".encode("cp1252"), "a.txt")
    saved("Köln", "b.txt")
    assert grid_of(tmp_path, encoding="cp1252")[1:] == [["a.txt", "Köln"], ["b.txt", "Köln"]]
    assert grid_of(saved(CLEAN), encoding="cp1252") == GRID
    assert grid_of(saved("a\n東京\n".encode("iso2022_jp")), encoding="iso2022_jp") == [["a"], ["東京"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", 'a,b\n1,"Open\n2,x\n', "row 2 .* a quote opens a cell"),
        ("t.csv", "1,x\n2,y\n", "looks like data"),
        ("t.csv", "T-9,x\nT-10,y\nT-11,z\n", "looks like data"),
        ("t.csv", "Hi,2026-03-01\nSo,2026-03-02\nBye,2026-03-03\n", "looks like data"),
        ("t.csv", "Good,1\nBad,0\nFine,1\n", "looks like data"),
        ("t.csv", "", "is empty"),
        ("t.jsonl", '{"a": 1}\n\n{"a": 1, "a": 2}\n', "line 3 is not valid JSON"),
        ("t.jsonl", "[1]\n", "line 1 is not a JSON object"),
        ("t.xlsx", CLEAN, "cannot be read as XLSX"),
        ("t.parquet", CLEAN, "cannot be read as Parquet"),
        ("t.ods", CLEAN, "is not a table"),
    ],
)
def test_a_damaged_file_is_refused(saved, name, content, message):
    with pytest.raises(TableError, match=message):
        open_table(saved(content, name))


def test_jsonl_has_a_column_for_every_key_and_keeps_its_types(saved, tmp_path):
    path = saved('\ufeff{"a": 1, "b": [1, "é"]}\r\n\r\n{"c": true, "a": 2.5, "b": NaN}\r\n', "t.jsonl")
    assert grid_of(path) == [["a", "b", "c"], ["1", '[1, "é"]', ""], ["2.5", "", "true"]]
    written = copy(path, tmp_path / "out.jsonl").read_text().splitlines()
    assert list(map(json.loads, written)) == [{"a": 1, "b": [1, "é"], "c": None}, {"a": 2.5, "b": None, "c": True}]
    assert pq.read_table(copy(path, tmp_path / "out.parquet")).select(["a", "c"]).to_pydict() == {
        "a": [1, 2.5],
        "c": [None, True],
    }


def test_a_workbooks_numbers_and_dates_read_as_they_show_and_stay_typed(tmp_path):
    cells = [
        (7, "000", "007"),
        (21341234, "00000\\-0000", "02134-1234"),
        (-12.5, "0.00", "-12.50"),
        (1.2345, "0.00", "1.2345"),
        (0.07, "0%", "7%"),
        (3.0, "General", "3"),
        (True, "General", "true"),
        (datetime(2026, 3, 1), "dd/mm/yyyy", "2026-03-01"),
        (datetime(2026, 3, 1, 9, 30), "dd/mm/yyyy hh:mm", "2026-03-01 09:30:00"),
        (time(9, 30), "hh:mm", "09:30:00"),
        ("#N/A", "General", "#N/A"),
    ]
    workbook = openpyxl.Workbook()
    workbook.active.append(["value"])
    for number, (value, number_format, _) in enumerate(cells, 2):
        workbook.active.cell(number, 1, value).number_format = number_format
    workbook.save(tmp_path / "t.xlsx")
    assert grid_of(tmp_path / "t.xlsx")[1:] == [[text] for *_, text in cells]
    _, *written = openpyxl.load_workbook(copy(tmp_path / "t.xlsx", tmp_path / "out.xlsx")).active["A"]
    assert [(cell.value, cell.number_format) for cell in written] == [cell[:2] for cell in cells]


def test_a_workbook_with_notes_a_title_merges_and_formulas(tmp_path, caplog):
    path = tmp_path / "t.XLSX"
    with xlsxwriter.Workbook(path) as workbook:
        workbook.add_worksheet("Notes").write_column(0, 0, ["About", "Read me"])
        sheet = workbook.add_worksheet("Data")
        sheet.merge_range("B1:C1", "Tickets")
        sheet.write_row("B3", ["team", "body"])
        sheet.merge_range("B4:B5", "billing")
        sheet.write_formula("C4", '="a"&"b"', None, "ab")
        sheet.write_formula("C5", "=1+1", None, "")
        sheet.write_row("B6", ["sales", "_x000D_\r"])
    with pytest.raises(TableError, match="which may be 3"):
        open_table(path)
    rows = [["billing", "ab"], ["billing", "=1+1"], ["sales", "_x000D_\r"]]
    assert grid_of(path, header_row=3) == [["team", "body"], *rows]
    assert "--sheet can choose 'Notes'" in caplog.text
    assert [b"result is not stored" in line for line in requests_of(path, header_row=3)] == [False, True, False]
    assert grid_of(path, sheet="notes") == [["About"], ["Read me"]]


def test_parquet_keeps_every_type(tmp_path):
    columns = {
        "small": (pa.array([0.1], pa.float32()), "0.1"),
        "large": (pa.array([2**63 - 1]), "9223372036854775807"),
        "price": (pa.array([Decimal("1.50")]), "1.50"),
        "day": (pa.array([date(1850, 3, 1)]), "1850-03-01"),
        "zoned": (pa.array([datetime(2026, 3, 1, tzinfo=UTC)], pa.timestamp("ns", "UTC")), "2026-03-01 00:00:00+00:00"),
        "fine": (pa.array([1], pa.timestamp("ns")), "1970-01-01 00:00:00.000000001"),
        "wait": (pa.array([timedelta(hours=2)], pa.duration("ns")), "2:00:00"),
        "kind": (pa.array(["a"]).dictionary_encode(), "a"),
        "nested": (pa.array([{"tags": ["x"]}]), '{"tags": ["x"]}'),
        "raw": (pa.array([b"\xff"]), "/w=="),
        "key": (pa.array([UUID(int=1).bytes], pa.uuid()), str(UUID(int=1))),
        "none": (pa.array([None]), ""),
    }
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table({name: array for name, (array, _) in columns.items()}), path)
    assert grid_of(path)[1] == [text for _, text in columns.values()]
    assert pq.read_table(copy(path, tmp_path / "out.parquet")) == pq.read_table(path)
    for ending in ("csv", "xlsx", "jsonl"):
        assert grid_of(copy(path, tmp_path / f"out.{ending}")) == grid_of(path)


@pytest.mark.filterwarnings("ignore:.*(BDay|PeriodDtype).*:FutureWarning")
def test_periods_in_parquet_have_the_text_that_pandas_gives_them(tmp_path):
    frequencies = "Y Y-JUN Q Q-MAR M 2M W W-MON W-WED W-THU W-SAT B D h min s ms us ns".split()
    moments = ["2026-03-05 07:08:09.123456789", "1961-12-29", None]
    frame = pd.DataFrame({name: pd.DatetimeIndex(moments).to_period(name) for name in frequencies})
    path = tmp_path / "t.parquet"
    frame.to_parquet(path)
    expected = [frequencies, *([str(period) for period in row] for row in frame.values[:2]), [""] * len(frequencies)]
    assert grid_of(path) == expected
    assert pd.read_parquet(copy(path, tmp_path / "out.parquet")).equals(frame)
    # The command itself does not import pandas, so Arrow does not know the type there.
    unregistered = (
        "import json, sys, pyarrow.parquet as pq; from oneread.launcher.tables import parquet;"
        "assert 'extension<' not in str(pq.read_schema(sys.argv[1]).types);"
        "table = parquet.read(sys.argv[1]); print(json.dumps([row.cells for row in table.rows()]));"
        "parquet.write(sys.argv[2], table.layout, (row.values for row in table.rows()))"
    )
    printed = subprocess.check_output([sys.executable, "-P", "-c", unregistered, path, tmp_path / "again.parquet"])
    assert json.loads(printed) == expected[1:]
    assert pd.read_parquet(tmp_path / "again.parquet").equals(frame)


@pytest.mark.parametrize("ending", ["xlsx", "parquet", "jsonl"])
def test_any_text_and_every_bit_of_a_number_is_written(tmp_path, ending):
    path = tmp_path / f"out.{ending}"
    TableWriter(path, [Column("text"), Column("p", float)]).write([text, 0.1 + 0.2] for text in NASTY)
    assert [list(row.values) for row in open_table(path).rows()] == [[text, 0.1 + 0.2] for text in NASTY]
    if ending == "xlsx":
        assert b"<f>" not in zipfile.ZipFile(path).read("xl/worksheets/sheet1.xml")


def test_text_that_a_spreadsheet_would_run_gets_an_apostrophe(tmp_path):
    formulas = ["=A1", "+A1", "-2+3", "@x", "-", "-inf", "+1 555", "\t=A1"]
    harmless = ["-5", "+1.5", "-1,5", "-1e-3", "a=b"]
    TableWriter(tmp_path / "out.csv", [Column("=h")], True).write([text] for text in formulas + harmless)
    assert list(csv.reader((tmp_path / "out.csv").read_text("utf-8").splitlines())) == [
        [text] for text in ["\ufeff'=h", *(f"'{text}" for text in formulas), *harmless]
    ]


def test_too_many_rows_for_a_sheet_leave_no_file(tmp_path, monkeypatch):
    writer = TableWriter(tmp_path / "out.xlsx", [Column("a")])
    writer.check(1_048_575)
    with pytest.raises(TableError, match="holds 1,048,575 rows"):
        writer.check(1_048_576)
    monkeypatch.setattr(workbook_writing, "MAX_ROWS", 1)
    with pytest.raises(TableError, match="rows below its header"):
        writer.write([["x"], ["y"]])
    assert list(tmp_path.iterdir()) == []


YAML = """\
on: &base
  type: choice
  instructions: Été?
  criteria: {yes: no, no: , on: 1.10, 007: 12:30, null: 2026-03-01, 1: {least: 2}}
listed:
  <<: *base
  criteria: [yes, No, 1, true]
no: {type: noul, criteria: {True: Hot, no: Cold}}
"""
CHOICE = {"type": "choice", "instructions": "Été?"}
OPTIONS = {"yes": "no", "no": None, "on": "1.10", "007": "12:30", "null": "2026-03-01", "1": {"least": 2}}
QUESTIONS = {
    "on": CHOICE | {"criteria": OPTIONS},
    "listed": CHOICE | {"criteria": dict.fromkeys(["yes", "No", "1", "true"])},
    "no": {"type": "noul", "criteria": {"true": "Hot", "false": "Cold"}},
}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.yaml", YAML),
        ("Q.YML", YAML.replace("\n", "\r\n").encode("utf-8-sig")),
        ("q.txt", YAML.encode("utf-16")),
        ("q.yaml", YAML.encode("cp1252")),
        ("q.yaml", json.dumps(QUESTIONS, indent="\t")),
        ("q.json", json.dumps({"state": "Hi", "questions": QUESTIONS}).encode("utf-16")),
    ],
    ids=range(6),
)
def test_questions_keep_their_spelling_and_order(saved, caplog, name, content):
    assert json.dumps(read_questions(saved(content, name), "cp1252")) == json.dumps(QUESTIONS)
    assert not caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (YAML.encode("cp1252"), "--encoding"),
        ("", "at least one id"),
        ("a: {type: noul, instructions: A}\na: {type: noul, instructions: B}", "line 2 repeats the key 'a'"),
        ("a: {type: choice, criteria: [x, x]}", "an option twice"),
        ("a: {type: noul, instruction: A}", "'a': unknown field 'instruction'"),
        ("a: {instructions: A}", "needs a type"),
        ("a:\n\ttype: noul", "Indent with spaces"),
        ("think_mode: never\nquestions: {a: {type: noul, instructions: A}}", "'think_mode' would have no effect"),
        ("a:\n  type: noul\n  instructions: !urgent Is it?", "takes the '!urgent' in line 3 for a tag"),
    ],
    ids=range(9),
)
def test_bad_questions_are_refused(saved, content, message):
    with pytest.raises(TableError, match=message):
        read_questions(saved(content, "q.yaml"))


def test_text_that_yaml_cuts_short_gets_a_warning(saved, caplog):
    text = "a:\n  type: choice # fine\n  instructions: Is it order #5?\n  criteria: {x: Cards, cash, y: Rest}\n"
    read_questions(saved(text, "q.yaml"))
    assert [message.partition(". ")[0] for message in caplog.messages] == [
        "Line 3: YAML takes '#5?' for a comment",
        "Line 4: the comma makes 'cash' a key",
    ]
