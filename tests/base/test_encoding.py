"""Bytes become text in one place, whichever program saved them."""

# ruff: noqa: RUF001

import logging
import random
import tracemalloc

import pytest

from trueloop import encoding
from trueloop.encoding import decode, detect_encoding, encoding_of, read_pieces, read_text

FIGURES = "".join(f"{row},{row * 3.5},abc\n" for row in range(2000))
GERMAN = "city,price,count\nZürich,1.5,3\nKöln,-20.25,4\n"
RUSSIAN = "Сегодня хорошая погода в городе\nЭто очень интересная книга\n"
SAMPLES = [
    *((GERMAN, name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")),
    ("BMI,age\n1,2\n", "utf-8"),  # starts as a bitmap does
    ("token\nq+ZeVnLIqe-x\n", "utf-8"),  # is valid UTF-7 too
    ("a,b\n~{abcd~},1\n", "utf-8"),  # and this is valid HZ
    ("", "utf-8"),
    (FIGURES.replace("abc", "7"), "utf-16-le"),
    ("a,b\n" + "\x1b[31mred\x1b[0m,1\n" * 20, "utf-8"),
    ("año,niño\n1,2\n", "cp1252"),
    ("Il était déjà très âgé à Noël, où ça?\n", "cp1252"),
    ("a,b\n1,café", "cp1252"),
    (FIGURES * 40 + "Café,é,1\n", "cp1252"),
    (RUSSIAN, "cp1251"),
    (RUSSIAN, "koi8-r"),
    ("πόλη,τιμή\nΑθήνα,1\nΘεσσαλονίκη,2\n", "cp1253"),
    ("名前,値段,数量\n" + FIGURES, "cp932"),
    ("城市,价格\n北京今天天气很好,1\n上海,2\n", "gb18030"),
    ("台北今天天氣很好\n我們去公園散步\n", "big5"),
    ("도시,가격\n서울은 맑습니다,1\n부산,2\n", "cp949"),
    ("שלום עולם, מה שלומך היום\n", "cp1255"),
    ("東京,1\n大阪,2\n", "cp932"),
    ("مرحبا بالعالم، كيف حالك اليوم\n", "cp1256"),
    ("miasto,opis\nŁódź,Dzisiaj świeci słońce i będzie ciepło\nGdańsk,Można pójść na plażę\n", "cp1250"),
    ("şehir,açıklama\nİstanbul,Bugün hava çok güzel ve güneşli\nMuğla,Yağmur yağıyor\n", "cp1254"),
    ("miestas,aprašymas\nKlaipėda,Šiandien šviečia saulė ir pučia vėjas\nŠiauliai,Rytoj turėtų būti šąla\n", "cp1257"),
    (FIGURES + "1,2,ÎLE\n", "cp1252"),
]


@pytest.fixture
def saved(tmp_path, caplog):
    caplog.set_level(logging.INFO, "trueloop")
    logging.getLogger("trueloop").addHandler(caplog.handler)

    def saved(data):
        (tmp_path / "a.txt").write_bytes(data)
        return tmp_path / "a.txt"

    yield saved
    logging.getLogger("trueloop").removeHandler(caplog.handler)


@pytest.mark.parametrize(("text", "name"), SAMPLES, ids=[f"{index}-{name}" for index, (_, name) in enumerate(SAMPLES)])
def test_text_comes_back_and_only_a_code_page_is_reported(saved, caplog, text, name):
    path = saved(text.replace("\n", "\r\n").encode(name))
    assert read_text(path) == "".join(read_pieces(path)) == path.read_text(encoding_of(path)) == text
    assert ("set --encoding" in caplog.text) == (not name.startswith("utf"))


@pytest.mark.parametrize("name", ["utf-8-sig", "utf-16", "cp932"])
@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_a_piece_may_end_inside_a_character_a_line_end_or_the_padding(saved, monkeypatch, name, size):
    monkeypatch.setattr(encoding, "PIECE_BYTES", size)
    path = saved("東京\r\nは\r晴れ\n\x1a\0\0".encode(name))
    assert "".join(read_pieces(path, name)) == "東京\nは\n晴れ\n"


@pytest.mark.parametrize("size", [5, 1 << 22])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (RUSSIAN.encode()[:-2], r"line 2: not valid utf-8 \(bytes d0\)"),
        (b"a,b\n1,2\nx\0,3\n" + b"4,5\n" * 9, "line 3: a NUL byte.*binary"),
        (random.Random(0).randbytes(5000), "binary"),
    ],
    ids=["cut", "nul", "random"],
)
def test_what_is_not_text_is_named_with_its_line(saved, monkeypatch, size, data, message):
    monkeypatch.setattr(encoding, "PIECE_BYTES", size)
    for read in (read_text, encoding_of, lambda path: list(read_pieces(path))):
        with pytest.raises(ValueError, match=message):
            read(saved(data))


def test_the_flag_overrules_the_guess(saved, caplog):
    assert read_text(saved("Łódź\n".encode("cp1250")), "cp1250") == "Łódź\n"
    assert decode(GERMAN.encode("utf-16-le"), "a", "utf-16") == GERMAN
    assert not caplog.text
    for name in ("klingon", "base64"):
        with pytest.raises(ValueError, match=f"--encoding {name} is unknown"):
            decode(b"a", "a", name)


def test_the_training_files_code_page_holds_for_all_but_unicode():
    assert detect_encoding("a,я\n".encode("cp1251"), "a", usual="cp1251") == "cp1251"
    assert detect_encoding("Łódź\n".encode("cp1250"), "a", usual="cp1250") == "cp1250"
    assert detect_encoding(RUSSIAN.encode(), "a", usual="cp1251") == "utf-8"


def test_chardet_is_imported_only_to_read_text():
    assert "chardet" not in vars(encoding)


def test_pieces_take_memory_that_does_not_grow_with_the_file(saved, monkeypatch):
    monkeypatch.setattr(encoding, "PIECE_BYTES", 1 << 16)
    path = saved(FIGURES.encode() * 600)
    tracemalloc.start()
    try:
        assert sum(map(len, read_pieces(path))) == 600 * len(FIGURES)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 5
    finally:
        tracemalloc.stop()
