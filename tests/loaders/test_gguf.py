import struct

import attrs
import gguf
import numpy as np
import pytest

import inferloom
from inferloom.errors import ModelFileError, UnsupportedModel
from inferloom.registry import discover
from inferloom.sources import open_vocabulary
from support import assets
from support.gguf_files import contents, opened, patched, write_gguf_parts
from support.tiny_models import tiny_llama, write_gguf

NUMBERS = {
    "UINT8": 255, "INT8": -128, "UINT16": 65535, "INT16": -2, "UINT32": 2**32 - 1, "INT32": -3,
    "UINT64": 2**64 - 1, "INT64": -(2**63), "FLOAT32": 0.5, "FLOAT64": 0.1, "BOOL": True,
}  # fmt: skip


@pytest.fixture(scope="module")
def model():
    return tiny_llama(vocabulary=True)


@pytest.fixture
def parts(model, tmp_path):
    return write_gguf_parts(model, tmp_path / "tiny.gguf", tensors_per_part=8)


@pytest.fixture
def path(model, tmp_path):
    return write_gguf(model, tmp_path / "tiny.gguf")


def test_every_value_type_is_read_alone_and_in_an_array(model, tmp_path):
    def extend(writer):
        for name, value in NUMBERS.items():
            writer.add_key_value(f"one.{name}", value, gguf.GGUFValueType[name])
            writer.add_key_value(
                f"two.{name}", [value] * 2, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType[name]
            )
        writer.add_array("texts", ["", "ß鰻🚀", "\0"])

    (path,) = write_gguf_parts(model, tmp_path / "tiny.gguf", extend=extend)
    metadata = opened(path).metadata

    for name, value in NUMBERS.items():
        assert metadata[f"one.{name}"] == value
        assert type(metadata[f"one.{name}"]) is type(value)
        assert metadata[f"two.{name}"].tolist() == [value] * 2
        assert metadata[f"two.{name}"].dtype.name == name.lower()
    assert metadata["texts"] == ["", "ß鰻🚀", "\0"]


@pytest.mark.parametrize("alignment", [1, 8, 32, 4096])
def test_tensors_are_found_at_any_alignment(tmp_path, alignment):
    model = tiny_llama(width=36, heads=2, feed_forward=7)
    (path,) = write_gguf_parts(model, tmp_path / "tiny.gguf", alignment=alignment)

    checkpoint = opened(path)

    assert contents(checkpoint) == contents(model)
    assert checkpoint.vocabulary is None


def test_a_file_is_known_by_its_content(model, path):
    assert contents(opened(path.rename(path.with_name("sha256-12ab")))) == contents(model)


def test_version_2_has_the_same_layout(model, path):
    path.write_bytes(b"GGUF" + struct.pack("<I", 2) + path.read_bytes()[8:])

    assert contents(opened(path)) == contents(model)


def test_the_vocabulary_gets_the_tokenizer_keys(model, path):
    keys = opened(path).vocabulary.metadata

    assert set(keys) == set(model.vocabulary.metadata)
    assert keys["tokenizer.ggml.tokens"] == model.metadata["tokenizer.ggml.tokens"]
    assert keys["tokenizer.ggml.token_type"].tolist() == model.metadata["tokenizer.ggml.token_type"]


def test_a_token_that_is_not_utf8_keeps_its_bytes(path):
    path.write_bytes(path.read_bytes().replace(b"<pad>", b"<\xff\xc3d>"))

    tokens = opened(path).vocabulary.metadata["tokenizer.ggml.tokens"]

    assert b"<\xff\xc3d>" in [token.encode("utf-8", "surrogateescape") for token in tokens]


def test_a_real_file_with_only_a_vocabulary_opens():
    checkpoint = opened(assets.shared_data("vocab/ggml-vocab-llama-spm.gguf"))

    tokens = checkpoint.vocabulary.metadata["tokenizer.ggml.tokens"]
    assert not checkpoint.tensors
    assert (len(tokens), tokens[:4]) == (32000, ["<unk>", "<s>", "</s>", "<0x00>"])


@pytest.mark.parametrize("given", [0, 2])
def test_a_split_file_gives_the_logits_of_the_whole(model, parts, given):
    assert parts[0].name == "tiny-00001-of-00003.gguf"
    with (
        inferloom.load(parts[given], backend="numpy", threads=1) as split,
        inferloom.load(model, backend="numpy", threads=1) as whole,
    ):
        np.testing.assert_allclose(split.logits([5, 6, 7]), whole.logits([5, 6, 7]), atol=1e-5)


def test_the_tokenizer_of_a_split_file_needs_only_the_first_part(parts):
    parts[1].unlink()

    assert "tokenizer.ggml.tokens" in open_vocabulary(parts[0], discover()).metadata


def test_a_renamed_part_says_how_parts_are_named(parts):
    with pytest.raises(ModelFileError, match=r"part 1 of 3 .* NAME-00001-of-00003.gguf"):
        opened(parts[0].rename(parts[0].with_name("model.gguf")))


def test_a_part_in_the_wrong_place_is_refused(parts):
    parts[1].write_bytes(parts[2].read_bytes())

    with pytest.raises(ModelFileError, match=r"00002-of-00003.gguf .* part 3 of 3"):
        opened(parts[0])


def test_parts_that_lack_a_tensor_are_refused(parts):
    parts[0].write_bytes(patched(parts[0].read_bytes(), "split.tensors.count", 4, "<i", 22))

    with pytest.raises(ModelFileError, match="hold 21 tensors, not 22"):
        opened(parts[0])


# After a matrix's name come its rank (4 bytes), its shape (16), its type (4) and its offset.
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"GGUF\1\0\0\0" + data[8:], "version 1"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: b"tjgg" + data[4:], "GGML format"),
        (lambda data: b"\0" * len(data), "not a GGUF file"),
        (lambda data: b"", "incomplete: it has 0 bytes"),
        (lambda data: b"\n<!DOCTYPE html><html>", "web page"),
        (lambda data: data[:8] + struct.pack("<q", -1) + data[16:], "tensor count"),
        (lambda data: data[:16] + struct.pack("<Q", 2**40) + data[24:], "key count"),
        (
            lambda data: data.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"),
            "ffn_up.weight' occurs twice",
        ),
        (lambda data: data.replace(b"ggml.bos_", b"ggml.eos_"), "eos_token_id' occurs twice"),
        (lambda data: patched(data, "llama.block_count", 0, "<I", 13), "value type 13"),
        (lambda data: patched(data, "tokenizer.ggml.tokens", 4, "<I", 9), "array of arrays"),
        (lambda data: patched(data, "tokenizer.ggml.tokens", 8, "<Q", 2**50), "array length"),
        (lambda data: patched(data, "tokenizer.ggml.tokens", 16, "<Q", 2**60), "item 0 of"),
        (lambda data: patched(data, "output.weight", 0, "<I", 9), "rank of the tensor"),
        (lambda data: patched(data, "output.weight", 4, "<q", -64), "impossible shape"),
        (lambda data: patched(data, "output.weight", 20, "<I", 12), "Q4_K blocks of 256"),
        (lambda data: patched(data, "output.weight", 24, "<Q", 0), "inside the tensor before"),
        (lambda data: patched(data, "output.weight", 24, "<Q", 2**40 + 1), "no multiple of 32"),
        (lambda data: patched(data, "output.weight", 24, "<Q", 2**63), "incomplete"),
    ],
)
def test_a_wrong_field_is_named(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))

    with pytest.raises(ModelFileError, match=message):
        opened(path)


def test_an_alignment_of_zero_is_refused(model, tmp_path):
    (path,) = write_gguf_parts(model, tmp_path / "tiny.gguf", alignment=8)
    path.write_bytes(patched(path.read_bytes(), "general.alignment", 4, "<I", 0))

    with pytest.raises(ModelFileError, match=r"'general.alignment' is 0"):
        opened(path)


def test_an_unknown_weight_type_lists_the_known_ones(path):
    path.write_bytes(patched(path.read_bytes(), "output.weight", 20, "<I", 999))

    with pytest.raises(UnsupportedModel, match=r"'output.weight' has the type id 999.*Q4_0"):
        opened(path)


def test_a_file_from_a_newer_inferloom_is_refused(model, tmp_path):
    newer = attrs.evolve(model, metadata={**model.metadata, "inferloom.format_version": 2})

    with pytest.raises(UnsupportedModel, match="newer inferloom"):
        opened(write_gguf(newer, tmp_path / "tiny.gguf"))


def test_the_limit_on_strings_is_for_all_arrays_together(tmp_path, monkeypatch):
    monkeypatch.setattr("inferloom_gguf._header.MAX_STRINGS", 3)
    model = tiny_llama()
    arrays = {"general.tags": ["a", "b", "c"], "general.languages": ["en"]}
    path = write_gguf(attrs.evolve(model, metadata=model.metadata | arrays), tmp_path / "m.gguf")

    with pytest.raises(ModelFileError, match=r"'general\.languages' .* past the limit of 3\."):
        opened(path)
