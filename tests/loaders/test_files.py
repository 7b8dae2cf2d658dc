import codecs
import io
import os

import pytest

import inferloom_files as files
from inferloom import InferloomError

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
        (TEXT.encode("utf-16-be"), ["UTF-16-BE"]),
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


class Trickle(io.RawIOBase):
    """A pipe whose writer sends a byte at a time."""

    def __init__(self, data):
        self.data = io.BytesIO(data)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.data.readinto(buffer[:1])


ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_pipe_may_deliver_its_first_bytes_one_by_one(encoding):
    pipe = io.BufferedReader(Trickle(TEXT.encode(encoding)))

    assert files.text_reader(pipe, "The pipe").read() == TEXT


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("text", ["", "a", "é", "\n", "a\n", "\na", "ab", "abc"])
def test_very_short_files_read(tmp_path, encoding, text):
    (tmp_path / "text").write_bytes(text.encode(encoding))

    assert files.read_text(tmp_path / "text") == text


def test_a_short_line_is_read_without_waiting_for_the_next():
    class Waiting(Trickle):
        def readinto(self, buffer):
            return super().readinto(buffer) or pytest.fail("a real pipe would block here")

    reader = files.text_reader(io.BufferedReader(Waiting(b"y\n")), "The pipe")

    assert next(reader.lines()) == "y"


@pytest.mark.parametrize("text", [TEXT, "\ufeffa\r\nb\rc\r", "\ufeff\ufeffa", ""])
def test_a_string_reads_like_the_file_that_holds_it(tmp_path, text):
    (tmp_path / "text").write_bytes(text.encode())
    reader = files.string_reader(text, "The text")

    with files.open_text(tmp_path / "text") as file:
        assert (reader.read(), reader.normalized) == (file.read(), file.normalized)


def test_a_string_is_never_taken_for_another_encoding():
    with pytest.raises(InferloomError, match="NUL bytes"):
        files.string_reader("a\0b\0", "The text").read()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a\r\n\rcafé au lait".encode("cp1252"), "line 3 has the byte 0xE9. Save it as UTF-8"),
        (b"some text\0\0 and more", "NUL bytes"),
        ("“quoted”".encode("utf-16-le"), "without a byte order mark, save it as UTF-8"),
        (b"<!DOCTYPE html>", "is a web page"),
        (b'{"a": }', "not valid JSON: .*line 1 column 7"),
        (b"[" * 100_000, "nested too deeply"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (None, "No such file"),
    ],
    ids=range(8),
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


def test_replacing_a_file_follows_a_link_and_keeps_the_permissions(tmp_path):
    private, link = tmp_path / "private", tmp_path / "link"
    private.touch(mode=0o600)
    link.symlink_to(private)

    with files.write_whole(link) as stream:
        stream.write(b"new")

    assert link.is_symlink()
    assert (private.read_bytes(), private.stat().st_mode & 0o777) == (b"new", 0o600)


@pytest.mark.parametrize("maker", ["mkdir", "mkfifo"])
def test_only_a_regular_file_is_replaced(tmp_path, maker):
    getattr(os, maker)(path := tmp_path / "out")

    with pytest.raises(InferloomError, match="not a regular file"), files.write_whole(path):
        pytest.fail("the refusal must come before the work of writing")

    assert list(tmp_path.iterdir()) == [path] and not path.is_file()


def test_a_file_may_have_the_longest_name(tmp_path):
    with files.write_whole(path := tmp_path / ("鰻" * 85)) as stream:
        stream.write(b"whole")

    assert path.read_bytes() == b"whole"


def test_the_limit_of_a_stream_counts_bytes(monkeypatch):
    monkeypatch.setattr("inferloom_files._text.MAX_TEXT_BYTES", 1000)
    with pytest.raises(InferloomError, match="larger than the limit"):
        files.text_reader(io.BytesIO("🚀".encode() * 300), "The pipe").read()


def test_a_stream_of_unknown_size_is_read_only_up_to_the_limit(monkeypatch):
    monkeypatch.setattr("inferloom_files._text.MAX_TEXT_BYTES", 1000)
    stream = io.BufferedReader(io.BytesIO(b"y\n" * 1_000_000))
    reader = files.text_reader(stream, "The pipe")

    with pytest.raises(InferloomError, match="The pipe is larger than the limit of 1,000 bytes"):
        reader.read()
    assert stream.tell() < 100_000
