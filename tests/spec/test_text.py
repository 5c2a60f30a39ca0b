import pytest

from steptime import SteptimeError
from steptime.spec.text import decode_text

TEXT = "name,time_us\ncafé 矩阵 \x1b[32m±\x1b[0m,410\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_unicode_is_read_without_a_word(encoding, caplog):
    assert decode_text(TEXT.encode(encoding), "runs.csv") == TEXT
    assert not caplog.text
    assert decode_text("".encode(encoding), "runs.csv") == ""


def test_windows_1252_is_read():
    assert decode_text("Größe,410 µs,€2".encode("cp1252"), "runs.csv") == "Größe,410 µs,€2"


@pytest.mark.parametrize("data", ["ф,ж".encode("cp1251"), "café\n".encode() + "café".encode("cp1252")])
def test_text_that_may_be_misread_gets_a_warning_that_names_the_encoding(data, caplog):
    decode_text(data, "runs.csv")
    assert "runs.csv is not UTF-8, so it was read in the encoding Windows-1252" in caplog.text


@pytest.mark.parametrize("data", [bytes(500), "name,time_us\na,1\n".encode("utf-16")[:-1]])
def test_what_is_not_whole_text_is_refused(data):
    with pytest.raises(SteptimeError, match=r"runs\.csv is cut short, or is not text"):
        decode_text(data, "runs.csv")
