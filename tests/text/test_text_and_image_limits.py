"""Small files that are huge once read: each is read or refused quickly, under a cap on memory."""

import json
import sys
import zlib

import pyarrow as pa
import pytest
from helpers import ROOT, environment, execute
from PIL import Image
from pyarrow import parquet

CAPPED = """
import json, resource, sys, time, psutil, pyarrow.parquet, train
from task_checks import settings
from tasks import images

memory = psutil.Process().memory_info()
resource.setrlimit(resource.RLIMIT_DATA, (memory.data + 2**30 - memory.rss,) * 2)
for data in sys.argv[1:]:
    task, start = train if "." in data else images, time.process_time()
    try:
        said = len(task.load_data(settings(task, data=data, run_format=3))[0]["train"])
    except ValueError as error:
        said = error
    print(json.dumps([data, str(said), time.process_time() - start]))
"""
EXPECTED = {
    "bomb": "the limits are 40,000,000 in all",
    "thin": "65,535 a side",
    "largest": "2",
    "photo": "2",
    "line.jsonl": "over 10,000,000 characters, which is the limit",
    "repeat.parquet": "1,000 times its size, which is the limit",
    "blank.parquet": "1,000 times its size, which is the limit",
}


def write_png(path, width, height):
    """One bit a pixel, and half clear, which takes the most work to show."""

    def chunk(kind, data):
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header = chunk(b"IHDR", width.to_bytes(4) + height.to_bytes(4) + bytes([1, 3, 0, 0, 0]))
    body = chunk(b"IDAT", zlib.compress(bytes((1 + (width + 7) // 8) * height), 1))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"PLTE", bytes(6)) + chunk(b"tRNS", b"\x80") + body)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_each_is_read_or_refused_within_5_seconds_and_a_gigabyte(tmp_path):
    sizes = {"bomb": (12_000, 12_000), "thin": (1, 100_000), "largest": (8000, 5000), "photo": None}
    for name, size in sizes.items():
        for label in "ab":
            (tmp_path / name / label).mkdir(parents=True)
        write_png(tmp_path / name / "a/a.png", 8, 8)
        if size:
            write_png(tmp_path / name / "b/b.png", *size)
    Image.new("L", (12_000, 9000)).save(tmp_path / "photo/b/b.jpg")
    (tmp_path / "line.jsonl").write_text(json.dumps({"text": "a" * 30_000_000}))
    repeated = pa.DictionaryArray.from_arrays(pa.array([0] * 40_000), ["a" * 100_000])
    parquet.write_table(pa.table({"text": repeated}), tmp_path / "repeat.parquet", store_schema=False)
    parquet.write_table(pa.table({"text": pa.nulls(10_000_000)}), tmp_path / "blank.parquet")

    options = {"cwd": tmp_path, "env": environment(PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}", OMP_NUM_THREADS=1)}
    result = execute([sys.executable, "-c", CAPPED, *EXPECTED], **options)
    assert result.returncode == 0, result.stderr
    found = {data: (said, seconds) for data, said, seconds in map(json.loads, result.stdout.splitlines())}
    for data, expected in EXPECTED.items():
        said, seconds = found[data]
        assert (said == expected if expected.isdecimal() else expected in said) and seconds < 5, (data, said, seconds)
