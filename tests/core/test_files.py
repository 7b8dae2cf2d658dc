import codecs

import pytest

from inferloom import InferloomError, files

TEXT = "première ligne\n\n鰻\n"


@pytest.mark.parametrize(
    ("data", "normalized"),
    [
        (TEXT.encode(), []),
        (codecs.BOM_UTF8 + TEXT.encode(), ["byte order mark"]),
        (TEXT.replace("\n", "\r\n").encode(), ["CRLF line ends"]),
        (TEXT.replace("\n", "\r").encode(), ["CR line ends"]),
        (TEXT.replace("\n", "\r\n").encode("utf-16"), ["UTF-16", "CRLF line ends"]),
        (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), ["UTF-16"]),
        (TEXT.encode("utf-16-le"), ["UTF-16-LE"]),
        (TEXT.encode("utf-32"), ["UTF-32"]),
    ],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, data, normalized):
    path = tmp_path / "text"
    path.write_bytes(data)

    assert files.read_text(path) == TEXT
    with files.open_text(path) as reader:
        assert list(reader.lines()) == ["première ligne", "", "鰻"]
        assert reader.normalized == normalized


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("café au lait".encode("cp1252"), "Save it as UTF-8"),
        (b"some text\0\0 and more", "NUL bytes"),
        (b'{"a": }', "not valid JSON: .*line 1 column 7"),
        (b"[" * 100_000, "nested too deeply"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (None, "No such file"),
    ],
    ids=range(6),
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, data, message):
    path = tmp_path / "given.json"
    if data is not None:
        path.write_bytes(data)

    with pytest.raises(InferloomError, match=f"given.json.*{message}"):
        files.read_json(path)


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "out"
    with files.write_whole(path) as stream:
        stream.write(b"first")
    with pytest.raises(KeyboardInterrupt), files.write_whole(path) as stream:
        stream.write(b"sec")
        raise KeyboardInterrupt

    assert path.read_bytes() == b"first"
    assert list(tmp_path.iterdir()) == [path]
