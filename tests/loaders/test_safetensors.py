import json

import numpy as np
import pytest

import inferloom
from inferloom.errors import InferloomError
from inferloom.loader import LoadRequest
from inferloom.registry import discover
from support import assets
from support.gguf_files import (
    folder_files,
    llama_arrays,
    safetensors_bytes,
    stored,
    tokenizer_file,
    write_folder,
)

ARRAYS, CONFIG = llama_arrays()
NORM = "model.norm.weight"
INDEX = "model.safetensors.index.json"


def load(source, loader="safetensors", **options):
    """The checkpoint as the loader gives it, before any architecture renames it."""
    registry = discover()
    request = LoadRequest(
        source=str(source), weight_types=registry.weight_types, open=None, **options
    )
    assert registry.loaders[loader].accepts(request.source)
    return registry.loaders[loader].load(request)


def assert_holds_the_model(checkpoint):
    assert checkpoint.metadata == CONFIG
    assert checkpoint.tensors.keys() == ARRAYS.keys()
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(checkpoint.tensors[name].to_numpy(), array)


@pytest.mark.parametrize(
    ("shards", "given", "removed"),
    [
        (1, "", None),
        (1, "model.safetensors", None),
        (3, "", None),
        (3, "", INDEX),
        (3, "model-00002-of-00003.safetensors", None),
        (3, "model-00002-of-00003.safetensors", INDEX),
    ],
)
def test_a_folder_or_any_of_its_files_gives_the_whole_model(tmp_path, shards, given, removed):
    files = folder_files(ARRAYS, CONFIG, shards=shards)
    files.pop(removed, None)
    files["._model.safetensors"] = b"what macOS leaves on other file systems"

    checkpoint = load(write_folder(tmp_path, files) / given)

    assert_holds_the_model(checkpoint)
    assert (checkpoint.folder, checkpoint.vocabulary) == (tmp_path, None)


def test_the_index_decides_among_other_weight_files(tmp_path):
    files = folder_files(ARRAYS, CONFIG, shards=2) | {"consolidated.safetensors": b""}

    assert_holds_the_model(load(write_folder(tmp_path, files)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(tmp_path, encoding):
    config = json.dumps(CONFIG, indent=2).replace("\n", "\r\n").encode(encoding)
    files = folder_files(ARRAYS, CONFIG) | {"config.json": config}

    assert_holds_the_model(load(write_folder(tmp_path, files)))


def test_each_float_type_gives_its_values_and_buffers_are_left_out(tmp_path):
    arrays = {
        "mask": np.ones((1, 1, 3, 3), bool),  # nine bytes, which leave the rest unaligned
        "position_ids": np.arange(4).reshape(1, 4),
        "single": np.array([[1.5, -2]], np.float32),
        "half": np.array([[1.5, -2]], np.float16),
        "brain": np.array([[0x3FC0, 0xC000]], np.uint16),
        "scalar": np.array(7, np.float32),
    }

    tensors = load(write_folder(tmp_path, folder_files(arrays, CONFIG))).tensors

    assert {name: (each.type.name, each.to_numpy().tolist()) for name, each in tensors.items()} == {
        "single": ("F32", [[1.5, -2]]),
        "half": ("F16", [[1.5, -2]]),
        "brain": ("BF16", [[1.5, -2]]),
        "scalar": ("F32", [7]),
    }


@pytest.mark.reference
def test_a_real_file_is_read_as_the_safetensors_library_reads_it():
    from safetensors.numpy import load_file

    folder = assets.hub_folder(assets.MINILM)
    expected = load_file(folder / "model.safetensors")
    del expected["embeddings.position_ids"]

    tensors = load(folder).tensors

    assert tensors.keys() == expected.keys()
    for name, array in expected.items():
        assert (tensors[name].shape, stored(tensors[name])) == (array.shape, array.tobytes())


@pytest.mark.parametrize("given", ["", "tokenizer.json"])
def test_a_tokenizer_needs_no_weights(tmp_path, given):
    source = write_folder(tmp_path, {"tokenizer.json": tokenizer_file()}) / given

    checkpoint = load(source, "tokenizer-file" if given else "safetensors", vocabulary_only=True)

    assert (checkpoint.vocabulary.path, checkpoint.tensors) == (source, {})
    assert inferloom.load_tokenizer(source).encode("abc") == list(b"abc")


def changed(**fields):
    """Weights in whose header the entry for the last norm has other fields."""
    edited = safetensors_bytes(ARRAYS, edit=lambda table: table[NORM].update(fields))
    return {"model.safetensors": edited}


def header(text):
    return {"model.safetensors": len(text).to_bytes(8, "little") + text}


def only(**files):
    return {"model.safetensors": None} | dict.fromkeys(files.values(), b"{}")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (only(), "holds no weights"),
        (only(a="pytorch_model.bin", b="args.bin"), "only as pytorch_model.bin.*save_pretrained"),
        (only(a="a.gguf", b="b.gguf"), "Name one of the files .*: a.gguf, b.gguf"),
        (only(a="a.safetensors", b="b.safetensors"), "a.safetensors, b.safetensors"),
        (only(a="adapter_config.json", b="adapter_model.safetensors"), "is an adapter"),
        (only(a=INDEX), "lacks the 'weight_map'"),
        (only() | {INDEX: b'{"weight_map": {"a": "gone.safetensors"}}'}, "gone.* is missing"),
        (only() | {INDEX: b'{"weight_map": {"a": "../a.safetensors"}}'}, "not a file beside it"),
        ({"config.json": None}, "has no config.json"),
        ({"config.json": b"[]"}, "must hold a JSON object"),
        ({"config.json": b'{"quantization_config": {"quant_method": "awq"}}'}, "'awq'.*GGUF"),
        (changed(dtype="I32"), "quantized into I32 integers.*GPTQ"),
        (changed(dtype="F8_E5M2"), "dtype 'F8_E5M2'.*F32, F16, BF16"),
        (changed(dtype="Q8_0"), "dtype 'Q8_0'"),
        (changed(dtype=None), "no dtype"),
        (changed(shape=[33]), r"128 bytes, but its shape \[33\] takes 132"),
        (changed(shape=[-1, -32]), "impossible shape"),
        (changed(data_offsets=[8, 4]), "impossible data_offsets"),
        (changed(data_offsets=[0, 128]), "inside the tensor before"),
        (header(b'{"a": {}, "a": {}}'), "'a' occurs twice"),
        (header(b"[" * 100_000), "not valid JSON"),
        (header(b"[]"), "not a JSON object"),
    ],
)
def test_what_is_wrong_with_a_folder_is_named(tmp_path, changes, message):
    files = folder_files(ARRAYS, CONFIG) | changes
    write_folder(tmp_path, {name: data for name, data in files.items() if data is not None})

    with pytest.raises(InferloomError, match=message):
        load(tmp_path)


def test_a_tensor_in_two_shards_is_refused(tmp_path):
    files = folder_files(ARRAYS, CONFIG, shards=2)
    files["model-00002-of-00002.safetensors"] = safetensors_bytes(ARRAYS)

    with pytest.raises(InferloomError, match="and so does another shard"):
        load(write_folder(tmp_path, files))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("pytorch_model.bin", b"PK\x03\x04", "is a PyTorch pickle"),
        ("config.json", b"{}", "is not a model.*give the folder"),
    ],
)
def test_a_file_that_is_no_model_is_explained(tmp_path, name, content, message):
    with pytest.raises(InferloomError, match=message):
        inferloom.load(write_folder(tmp_path, {name: content}) / name)
