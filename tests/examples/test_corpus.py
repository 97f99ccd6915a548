import codecs

import pytest

from corpus import read_text

TEXT = "Grüße aus Köln, ¿qué tal?\n½ ± ° {}[]<>;;; Þór\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "mark, encoding",
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
        (b"", "latin-1"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, mark, encoding, newline):
    path = tmp_path / "text.txt"
    path.write_bytes(mark + TEXT.replace("\n", newline).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    "text, encoding",
    [
        ("“quoted” for €5\n", "cp1252"),
        ("日本語のテキスト\n", "utf-8"),
        ("plain words\n" * 20_000 + "café", "latin-1"),
        ("plain words\n" * 20_000 + "café", "utf-8"),
    ],
    ids=["windows", "japanese", "late latin-1", "late utf-8"],
)
def test_rare_letters_survive(tmp_path, text, encoding):
    path = tmp_path / "text.txt"
    path.write_bytes(text.encode(encoding))
    assert read_text(path) == text


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "is empty"),
        (b" \r\n", "is empty"),
        (codecs.BOM_UTF8, "is empty"),
        (codecs.BOM_UTF16_LE, "is empty"),
        (bytes(range(256)), "is not text"),
        (TEXT.encode("utf-16-le"), "is not text"),
    ],
)
def test_a_file_without_text_is_refused(tmp_path, content, cause):
    path = tmp_path / "text.txt"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=rf"text\.txt {cause}"):
        read_text(path)


def test_an_unreadable_path_is_named_with_its_cause(tmp_path):
    with pytest.raises(ValueError, match=r"absent\.txt: No such file"):
        read_text(tmp_path / "absent.txt")
    with pytest.raises(ValueError, match="Is a directory"):
        read_text(tmp_path)
