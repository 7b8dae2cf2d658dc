import contextlib
import signal
import time
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest

import inferloom
from inferloom import Tensor
from support import cli
from support.gguf_files import (
    contents,
    folder_files,
    llama_arrays,
    opened,
    tokenizer_file,
    write_folder,
    write_gguf_parts,
)
from support.references import load
from support.tiny_models import BYTE_VOCABULARY_SIZE, tiny_llama, write_gguf

ARRAYS, CONFIG = llama_arrays()
FILES = folder_files(ARRAYS, CONFIG) | {"tokenizer.json": tokenizer_file()}


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "tiny-1.5b", FILES)


@pytest.fixture
def output(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "model.gguf"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A 67 MB file, nearly all of it one tensor."""
    model = tiny_llama(width=256, layers=1, tied=True)
    embedding = Tensor.from_array("", np.tile(np.linspace(-1, 1, 256), (1 << 16, 1)))
    path = tmp_path_factory.mktemp("large") / "large.gguf"
    yield write_gguf(model.with_tensors({"token_embd.weight": embedding}), path)
    path.unlink()


def logits(source, **options):
    with load(source, **options) as model:
        return model.logits(list(b"Hi there"))


def test_the_file_gives_what_quantizing_at_load_gives(folder, output):
    (record,) = cli.run("convert", folder, output, "--quantize", "q4_0", "--json").records

    assert record == {
        "path": str(output),
        "bytes": output.stat().st_size,
        "tensor_types": {"Q8_0": 1, "F32": 3, "Q4_0": 7},
    }
    np.testing.assert_allclose(logits(output), logits(folder, quantize="Q4_0"), atol=1e-5)
    assert inferloom.load_tokenizer(output).encode("ß\0\0") == [0xC3, 0x9F, 261]
    assert list(output.parent.iterdir()) == [output]


def test_keys_have_the_types_that_llama_cpp_demands(folder, output):
    cli.run("convert", folder, output, "--quantize", "F16")

    fields = gguf.GGUFReader(output).fields
    for key, types, value in [
        ("general.name", ["STRING"], "tiny-1.5b"),
        ("general.file_type", ["UINT32"], 1),
        ("inferloom.format_version", ["UINT32"], 1),
        ("llama.block_count", ["UINT32"], 1),
        ("llama.rope.freq_base", ["FLOAT32"], 10_000),
        ("tokenizer.ggml.merges", ["ARRAY", "STRING"], ["Ā Ā"]),
        ("tokenizer.ggml.token_type", ["ARRAY", "INT32"], [1] * 256 + [3] * 5 + [1] + [5] * 8),
    ]:
        assert ([kind.name for kind in fields[key].types], fields[key].contents()) == (types, value)
    assert fields["tokenizer.ggml.tokens"].contents()[BYTE_VOCABULARY_SIZE:][-1] == "[PAD269]"


def test_without_a_type_matrices_stay_as_they_are_and_vectors_become_f32(folder, output):
    halves = {name: array.astype(np.float16) for name, array in ARRAYS.items()}
    write_folder(folder, folder_files(halves, CONFIG))

    assert "8 F16, 3 F32" in cli.run("convert", folder, output).out
    np.testing.assert_allclose(logits(output), logits(folder), atol=1e-5)


def test_a_split_gguf_is_joined_with_all_its_keys(tmp_path, output):
    settings = {"flag": True, "ids": [1, -2], "negative": -1, "words": ["<odd>"], "ratio": 0.5}
    model = tiny_llama(vocabulary=True, settings=settings)
    parts = write_gguf_parts(model, tmp_path / "tiny.gguf", tensors_per_part=8)
    parts[0].write_bytes(parts[0].read_bytes().replace(b"<odd>", b"<\xff\xfed>"))

    cli.run("convert", parts[0], output, "-t", 3)

    before, after = opened(parts[0]), opened(output)
    assert contents(after) == contents(model)
    for key, value in before.metadata.items():
        np.testing.assert_array_equal(after.metadata[key], value, strict=True)


def test_a_source_with_another_alignment_and_an_override(tmp_path, output):
    model = tiny_llama(width=36, heads=2, feed_forward=7, vocabulary=True)
    (source,) = write_gguf_parts(model, tmp_path / "tiny.gguf", alignment=4096)

    cli.run("convert", source, output, "--override-kv", "tokenizer.ggml.pre=str:qwen2")

    assert contents(opened(output)) == contents(model)
    assert opened(output).metadata["tokenizer.ggml.pre"] == "qwen2"


def test_a_folder_without_a_tokenizer_gives_a_warning_and_a_model_for_ids(folder, output):
    (folder / "tokenizer.json").unlink()

    assert "only token ids" in cli.run("convert", folder, output).err
    np.testing.assert_allclose(logits(output), logits(folder), atol=1e-5)


def test_a_file_in_format_version_1_still_opens(folder):
    """`convert` wrote it from this folder with `--quantize Q8_0`. It is never to be rewritten."""
    path = Path(__file__).with_name("format-1.gguf")

    with load(path) as model:
        ours = model.logits(model.tokenizer.encode("Hi there"))

    assert opened(path).metadata["inferloom.format_version"] == 1
    assert np.linalg.norm(ours - logits(folder)) < 0.05 * np.linalg.norm(ours)


@pytest.mark.parametrize("target", ["itself", "link", "other part", "weights", "folder", "nowhere"])
def test_an_output_that_would_do_harm_is_refused(tmp_path, folder, target):
    parts = write_gguf_parts(tiny_llama(), tmp_path / "tiny.gguf", tensors_per_part=8)
    (tmp_path / "link.gguf").symlink_to(parts[0])
    source, output, message = {
        "itself": (parts[0], parts[0], "the source itself"),
        "link": (tmp_path / "link.gguf", parts[0], "the source itself"),
        "other part": (parts[0], parts[2], "the source itself"),
        "weights": (folder, folder / "model.safetensors", "not a GGUF file, so it is left alone"),
        "folder": (parts[0], folder, "is not a file"),
        "nowhere": (folder, tmp_path / "absent" / "a.gguf", "absent does not exist"),
    }[target]
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    assert message in cli.refusal("convert", source, output, "--quantize", "Q8_0")
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"output.weight": np.full((101, 64), np.nan)}, "'output.weight' cannot be stored as Q8_0"),
        ({"blk.0.stray.weight": np.ones(4)}, "does not use: 'blk.0.stray.weight'"),
    ],
)
def test_a_failure_leaves_an_earlier_file_as_it_was(tmp_path, output, changes, message):
    tensors = {name: Tensor.from_array(name, array) for name, array in changes.items()}
    source = write_gguf(tiny_llama().with_tensors(tensors), tmp_path / "bad.gguf")
    output.write_bytes(b"GGUF from before")

    assert message in cli.refusal("convert", source, output, "--quantize", "Q8_0")
    assert [path.read_bytes() for path in output.parent.iterdir()] == [b"GGUF from before"]


@pytest.mark.parametrize(
    ("blocks", "drafts", "message"),
    [
        (2, 5, "nextn_predict_layers' is 5, but must be below the 2 blocks"),
        (2, 2**32 - 1, "must be below the 2 blocks"),
        (2**32 - 1, 2**32 - 4, "blk.2.attn_norm"),
    ],
)
def test_no_mtp_names_a_wrong_count_of_blocks(tmp_path, output, blocks, drafts, message):
    model = tiny_llama(layers=2, settings={"block_count": blocks, "nextn_predict_layers": drafts})
    source = write_gguf(model, tmp_path / "bad.gguf")

    assert message in cli.refusal("convert", source, output, "--no-mtp")


def test_memory_does_not_grow_with_the_tensors(large, output):
    tracemalloc.start()
    try:
        cli.run("convert", large, output, "--quantize", "BF16", "-t", 1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak < output.stat().st_size


def wait_until_writing(process, folder):
    while process.poll() is None:
        with contextlib.suppress(OSError):
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                if link.readlink().parent == folder and link.stat().st_size:
                    return
        time.sleep(0.005)
    pytest.fail(f"it ended before it wrote anything: {process.communicate()}")


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs Linux's /proc")
@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_an_interrupted_conversion_leaves_no_file(large, output, number, code):
    process = cli.start("convert", large, output, "--quantize", "Q6_K", "-t", 1)
    wait_until_writing(process, output.parent)

    process.send_signal(number)

    _, errors = process.communicate(timeout=60)
    assert (process.returncode, list(output.parent.iterdir())) == (code, [])
    assert b"Traceback" not in errors
