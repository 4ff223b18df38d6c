"""A process that has hashed a file does not read it again, and still notices each edit."""

import os
import time

from trueloop.base import files


def test_an_unchanged_file_is_read_once(tmp_path, monkeypatch):
    path, read, checksum = tmp_path / "a.py", [], files.checksum
    path.write_text("a = 1")
    monkeypatch.setattr(files, "CLOCK_TICK_NS", 0)
    monkeypatch.setattr(files, "checksum", lambda path: read.append(path) or checksum(path))
    assert files.kept_checksum(path) == files.kept_checksum(path) == checksum(path)
    assert read == [path]


def test_an_edit_of_equal_size_and_time_of_modification_is_noticed(tmp_path, monkeypatch):
    path = tmp_path / "a.py"
    path.write_text("a = 1")
    monkeypatch.setattr(files, "CLOCK_TICK_NS", 0)
    first, before = files.kept_checksum(path), path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        time.sleep(0.01)
        path.write_text("a = 2")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert files.kept_checksum(path) == files.checksum(path) != first


def test_an_edit_within_a_tick_of_the_clock_is_noticed(tmp_path, monkeypatch):
    path = tmp_path / "a.py"
    path.write_text("a = 1")
    unmoved = files.stamp(path)
    monkeypatch.setattr(files, "CLOCK_TICK_NS", 10**12)
    monkeypatch.setattr(files, "stamp", lambda _: unmoved)
    first = files.kept_checksum(path)
    path.write_text("a = 2")
    assert files.kept_checksum(path) == files.checksum(path) != first
