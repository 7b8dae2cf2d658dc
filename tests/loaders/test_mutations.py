"""However a header is changed, the file either loads and can be read whole, or is refused."""

import collections

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import inferloom
from inferloom.errors import InferloomError
from inferloom.registry import discover
from inferloom.sources import build_graph
from support.fuzzing import fuzz
from support.gguf_files import (
    folder_files,
    llama_arrays,
    opened,
    safetensors_bytes,
    write_folder,
)
from support.tiny_models import CONTROL_TOKENS, tiny_llama, write_gguf

HEADER_BYTES = 1400  # a little more than either header
EDGES = [0, 1, 2, 8, 9, 13, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**60, 2**63, 2**64 - 1]
ARRAYS, CONFIG = llama_arrays()

fields = st.builds(
    lambda number, size: number.to_bytes(8, "little")[:size],
    st.sampled_from(EDGES),
    st.sampled_from([1, 4, 8]),
)
edits = st.lists(
    st.tuples(
        st.integers(0, HEADER_BYTES),
        fields | st.binary(min_size=1, max_size=4),
        st.sampled_from(["overwrite"] * 5 + ["insert", "delete", "cut"]),
    ),
    min_size=1,
    max_size=3,
)
scalars = st.sampled_from(
    [*EDGES, -1, 32, 128, 10**400, 32.0, np.nan, None, True, "F16", "I64", "\ud800", [], {}]
)
json_values = scalars | st.lists(scalars, max_size=3)


def mutated(data, changes):
    data = bytearray(data)
    for place, new, how in changes:
        stop = {"insert": place, "cut": len(data)}.get(how, place + len(new))
        data[place:stop] = new if how in ("overwrite", "insert") else b""
    return data


def loads(source):
    try:
        checkpoint = opened(source)
        with np.errstate(all="ignore"):  # bytes read as another type hold NaNs
            for tensor in checkpoint.tensors.values():
                assert tensor.to_numpy().shape == tensor.shape
        build_graph(checkpoint, discover())
    except InferloomError as error:
        assert "\n" not in str(error)
        str(error).encode()  # it can be printed
        return False
    return True


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    model = tiny_llama(width=32, layers=1, settings={"words": ["a", "bc"], "counts": [1, 2]})
    path = write_gguf(opened(model, quantize="Q4_0"), tmp_path_factory.mktemp("fuzz") / "a.gguf")
    assert loads(path)
    return path, path.read_bytes()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = write_folder(tmp_path_factory.mktemp("fuzz"), folder_files(ARRAYS, CONFIG))
    assert loads(path)
    return path


@fuzz(150)
@given(changes=edits)
def test_gguf_bytes(gguf_file, changes):
    path, data = gguf_file
    path.write_bytes(mutated(data, changes))

    assert not (loads(path) and any(how == "cut" for _, _, how in changes))


@fuzz(150)
@given(changes=edits)
def test_safetensors_bytes(folder, changes):
    (folder / "model.safetensors").write_bytes(mutated(safetensors_bytes(ARRAYS), changes))

    assert not (loads(folder) and any(how == "cut" for _, _, how in changes))


@fuzz(150)
@given(
    name=st.sampled_from(list(ARRAYS)),
    field=st.sampled_from(["dtype", "shape", "data_offsets"]),
    value=json_values,
)
def test_safetensors_fields(folder, name, field, value):
    data = safetensors_bytes(ARRAYS, edit=lambda table: table[name].update({field: value}))
    (folder / "model.safetensors").write_bytes(data)

    assert loads(folder) == (data == safetensors_bytes(ARRAYS))


@fuzz(150)
@given(key=st.sampled_from([*CONFIG, "rope_scaling", "head_dim"]), value=json_values)
@example(key="head_dim", value=10**400)
def test_config_fields(tmp_path_factory, key, value):
    folder = tmp_path_factory.getbasetemp() / "config"
    loads(write_folder(folder, folder_files(ARRAYS, CONFIG | {key: value})))


@pytest.fixture(scope="module")
def vocabulary_file(tmp_path_factory):
    model = tiny_llama(width=32, layers=1, vocabulary=True)
    path = write_gguf(model, tmp_path_factory.mktemp("fuzz") / "a.gguf")
    return path, path.read_bytes()


def test_gguf_vocabulary(vocabulary_file, caplog):
    """A vocabulary that loads has only ids in range, and loses no text without a warning."""
    path, data = vocabulary_file
    outcomes = collections.Counter()
    text = '!"#a' + "".join(CONTROL_TOKENS)  # the first three are within reach of the edits
    keys = ["model", "tokens", "token_type", "merges", "bos_token_id"]

    @fuzz(150)
    @given(changes=edits, key=st.sampled_from(keys))
    @example(key="bos_token_id", changes=[(4, b"\xff\xff", "overwrite")])  # out of range
    @example(key="tokens", changes=[(16 + 33 * 10 + 8, b"?", "overwrite")])  # "!" is gone
    def check(changes, key):
        start = data.index(name := f"tokenizer.ggml.{key}".encode()) + len(name)
        path.write_bytes(mutated(data, [(start + at % 400, new, how) for at, new, how in changes]))
        caplog.clear()
        try:
            tokenizer = inferloom.load_tokenizer(path)
        except InferloomError as error:
            assert str(path) in str(error)
            outcomes["refused"] += 1
            return

        ids = tokenizer.encode(text, add_special=False)
        warned = "cannot spell" in caplog.text
        others = {*tokenizer.encode("\0\0 é"), *tokenizer.end_tokens, tokenizer.bos_token} - {None}
        assert {*ids, *others} <= set(range(len(tokenizer)))
        assert (tokenizer.decode(ids) == text) != warned
        outcomes["warned" if warned else "intact"] += 1

    check()
    assert outcomes["refused"] > 10 and outcomes["intact"] > 10 and outcomes["warned"]
