"""Small files that are huge once read, and huge ones, are refused quickly and in little memory."""

import gzip
import io
import json
import sys
import zipfile
from types import SimpleNamespace

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ROOT, environment, execute

from trueloop.tables import limits, reader
from trueloop.tables.reader import TableOptions, read_table

READ_UNDER_A_CAP = """
import json, psutil, resource, sys, time
from trueloop.tables.reader import TableOptions, read_table
# The imports take a quarter of the gigabyte. A CUDA build of torch reserves more, which is not the reader's doing.
cap = getattr(psutil.Process().memory_info(), "data", 250_000_000) + 750_000_000
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
found = {}
for name in sys.argv[1:]:
    start = time.process_time()
    try:
        said = f"read {len(read_table(name, TableOptions(), ['y']))} rows"
    except (ValueError, MemoryError) as error:
        said = repr(error)
    found[name] = said, time.process_time() - start
print(json.dumps(found))
"""


def workbook(rows, strings=None):
    book, plain, changed = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    book.save(plain)
    space = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(changed, "w", zipfile.ZIP_DEFLATED, compresslevel=6) as new:
        parts = {name: old.read(name) for name in old.namelist()}
        parts["xl/worksheets/sheet1.xml"] = f"<worksheet {space}><sheetData>{''.join(rows)}</sheetData></worksheet>"
        parts["xl/sharedStrings.xml"] = f"<sst {space}><si><t>{strings}</t></si></sst>"
        kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
        listed = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{kind}"/></Types>'
        parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace(b"</Types>", listed.encode())
        for name, content in parts.items():
            new.writestr(name, content)
    return changed.getvalue()


def row(number, *columns):
    return f'<row r="{number}">' + "".join(f'<c r="{column}{number}"><v>1</v></c>' for column in columns) + "</row>"


def parquet(column, **options):
    file = io.BytesIO()
    pq.write_table(pa.table({"y": column}), file, compression="zstd", store_schema=False, **options)
    return file.getvalue()


def repeated():
    return pa.DictionaryArray.from_arrays(pa.array([0] * 40_000), ["a" * 100_000])


UNPACKS, SPARSE, LONG = "unpacks to over", "hold under 1 in 100", "a row is over the limit of 10,000,000"
FILES = {
    "repeat.parquet": (lambda: parquet(repeated()), UNPACKS),
    "nested.parquet": (lambda: parquet(pa.ListArray.from_arrays([0, 40_000], repeated())), UNPACKS),
    "blank.parquet": (lambda: parquet(pa.nulls(20_000_000, pa.int8())), UNPACKS),
    "delta.parquet": (
        lambda: parquet(["a" * 100_000] * 800, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY"),
        UNPACKS,
    ),
    "rows.csv.gz": (lambda: gzip.compress(b"1,2\n" * 2**18) * 1900, UNPACKS),
    "spaces.xlsx": (lambda: workbook([" " * 70_000_000]), UNPACKS),
    "shared.xlsx": (lambda: workbook(['<row><c t="s"><v>0</v></c></row>'] * 50_000, "a" * 30_000), UNPACKS),
    "stray.xlsx": (lambda: workbook([row(1, "A", "XFD"), *(row(n, "A", "B") for n in range(2, 20_000))]), SPARSE),
    "far.xlsx": (lambda: workbook([row(1, "A"), row(2_000_000_000, "A")]), "limit of 1,048,576"),
    "short.csv": (lambda: "y," + ",".join(f"c{n}" for n in range(19_000)) + "\n1,2" * 40_000, SPARSE),
    "sparse.jsonl": (lambda: "".join(f'{{"y": 1, "k{n % 19_000}": 1}}\n' for n in range(40_000)), SPARSE),
    "commas.csv": (lambda: "1," * 15_000_000, LONG),
    "field.csv": (lambda: "x,y\n" + "a" * 10_000_001, "line 2: " + LONG),
    "line.jsonl": (lambda: '{"y": "' + "a" * 10_000_000 + '"}', LONG),
    "wide.csv": (lambda: ",".join("1" * 20_001), "20,001 columns; the limit is 20,000"),
    "wide.jsonl": (lambda: json.dumps(dict.fromkeys(range(100_000), 1)), "100,000 columns"),
    "deep.jsonl": (lambda: '{"y": ' + "[" * 100_000 + "]" * 100_000 + "}", "deeper than the limit of 100"),
    "deep900.jsonl": (lambda: '{"y": ' + "[" * 900 + "]" * 900 + "}", "deeper than the limit of 100"),
    "digits.jsonl": (lambda: '{"y": ' + "9" * 5000 + "}", "line 1: a number is over the limit of 4,300 digits"),
    "comments.csv": (lambda: "# note\n" * 3 + "\n" * 40_000 + "x,y\n1,2\n", "read 1 rows"),
    "long.csv": (lambda: "x,y\n1,1" + " " * 500_000 + "x", "read 1 rows"),  # csv's own limit is 131,072
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    for name, (make, _) in FILES.items():
        content = make()
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    command = [sys.executable, "-c", READ_UNDER_A_CAP, *FILES]
    done = execute(command, cwd=folder, env=environment(PYTHONPATH=ROOT, OMP_NUM_THREADS=1))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", FILES)
def test_a_file_gets_its_answer_within_5_seconds_and_1_gb(outcomes, name):
    said, seconds = outcomes[name]
    assert FILES[name][1] in said
    assert seconds < 5


def test_the_limits_on_size(tmp_path, monkeypatch):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"x,y\n" + b"1,2\n" * 300))
    for name, message in (("MAX_UNPACKED_BYTES", "unpacks to over 20 bytes"), ("MAX_FILE_BYTES", "the limit is 20")):
        monkeypatch.setattr(reader, name, 20)
        with pytest.raises(ValueError, match=message):
            read_table(tmp_path / "a.gz", TableOptions())


def test_an_older_run_still_reads_what_a_new_one_refuses(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_BYTES", 0)
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"x,y\n" + b"1,2\n" * 9000))
    with pytest.raises(ValueError, match=UNPACKS):
        read_table(tmp_path / "a.gz", TableOptions())
    assert len(read_table(tmp_path / "a.gz", SimpleNamespace(**vars(TableOptions()), run_format=2))) == 9000


def test_parquet_of_every_kind_of_text_passes_the_check(tmp_path):
    columns = {
        "chat": [[{"role": "user", "n": 1}]] * 3,
        "kind": pa.array(["a", "b", "a"]).dictionary_encode(),
        "map": pa.array([[("a", "b")]] * 3, pa.map_(pa.string(), pa.string())),
        "blank": pa.nulls(3, pa.string()),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=2)
    table = read_table(tmp_path / "a.parquet", TableOptions())
    assert table.frame.iloc[2].tolist() == ['[{"role": "user", "n": 1}]', "a", '[["a", "b"]]', ""]
