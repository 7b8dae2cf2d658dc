import json
import logging
import shutil
import socket

import huggingface_hub
import pytest
from huggingface_hub import constants

import inferloom
from inferloom.errors import InferloomError, ModelFileError
from support.gguf_files import (
    contents,
    folder_files,
    llama_arrays,
    opened,
    tokenizer_file,
    write_folder,
    write_gguf_parts,
)
from support.mock_hub import MockHub
from support.tiny_models import tiny_llama

TRANSFORMER = {"type": "sentence_transformers.models.Transformer", "path": ""}
POOLING = {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}
SETTINGS = {
    "tokenizer.json": tokenizer_file(),
    "chat_template.jinja": b"{{ messages[0].content }}",
    "modules.json": json.dumps([TRANSFORMER, POOLING]).encode(),
    "1_Pooling/config.json": b'{"pooling_mode_cls_token": true}',
    "sentence_bert_config.json": b'{"max_seq_length": 48}',
}
WEIGHTS = folder_files(*llama_arrays(), shards=2)
CLUTTER = dict.fromkeys(
    [
        "README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json",
        "original/tokenizer.model", "trainer_state.json", "tiny-Q8_0.gguf",
    ],
    b"unwanted",
)  # fmt: skip
GGUF_MODEL = tiny_llama(vocabulary=True)


def allow_only(address, monkeypatch):
    """Fail a test that is about to look up or connect to anything else, such as the real hub."""
    resolve = socket.getaddrinfo

    def guarded(host, port, *arguments, **keywords):
        if (host, port) != address:
            pytest.fail(f"a request was meant for {host}:{port}, not for the mock")
        return resolve(host, port, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = MockHub()
    server.repositories["acme/tiny"] = WEIGHTS | SETTINGS | CLUTTER
    # HF_ENDPOINT is read at import, into both of these.
    files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    allow_only(server.server_address, monkeypatch)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    yield server
    server.stop()


@pytest.fixture
def ggufs(hub, tmp_path):
    """A repository in which only Q4_K_M, in three parts, and F16 are real files."""
    parts = write_gguf_parts(GGUF_MODEL, tmp_path / "tiny-q4_k_m.gguf", tensors_per_part=8)
    (whole,) = write_gguf_parts(GGUF_MODEL, tmp_path / "tiny-fp16.gguf")
    others = ["tiny.Q4_K.gguf", "tiny-BF16.gguf", "mmproj-F16.gguf", "a-Q8_0.gguf", "b-Q8_0.gguf"]
    hub.repositories["acme/tiny-GGUF"] = {
        **{f"Q4_K_M/{part.name}": part.read_bytes() for part in parts},
        **dict.fromkeys([*others, "config.json"], b"unwanted"),
        whole.name: whole.read_bytes(),
    }
    return [f"Q4_K_M/{part.name}" for part in parts]


def fetch_as_another_program(hub, repository, names):
    for name in names:
        huggingface_hub.hf_hub_download(repository, name, endpoint=hub.url)
    hub.requests.clear()
    hub.downloads.clear()


def test_only_the_needed_files_are_fetched_with_progress_and_in_silence(hub, tmp_path, capfd):
    reports = []

    checkpoint = opened("acme/tiny", progress=lambda *report: reports.append(report))

    assert sorted(hub.downloads) == sorted(WEIGHTS | SETTINGS)
    assert contents(checkpoint) == contents(opened(write_folder(tmp_path / "local", WEIGHTS)))
    assert checkpoint.source == "acme/tiny"
    shards = sum(len(data) for name, data in WEIGHTS.items() if name.endswith(".safetensors"))
    assert reports[-1] == ("Downloading acme/tiny", shards, shards)
    counts = [done for _, done, total in reports if total == shards]
    assert counts[0] == 0 and counts == sorted(counts)
    assert capfd.readouterr() == ("", "")


def test_progress_is_reported_when_a_mirror_lists_no_sizes(hub, ggufs, tmp_path):
    hub.lists_sizes = False
    reports = []

    opened("acme/tiny-GGUF:F16", progress=lambda task, *counts: reports.append(counts))

    size = (tmp_path / "tiny-fp16.gguf").stat().st_size
    assert (reports[0], reports[-1]) == ((0, size), (size, size))


def test_a_tokenizer_fetches_no_weights_and_the_model_then_fetches_only_those(hub):
    assert inferloom.load_tokenizer("acme/tiny").encode("abc") == list(b"abc")
    assert sorted(hub.downloads) == sorted([*SETTINGS, "config.json"])

    opened("acme/tiny")
    assert sorted(hub.downloads) == sorted(WEIGHTS | SETTINGS)


@pytest.mark.parametrize("source", ["acme/tiny", "acme/tiny-GGUF:Q4_K_M"])
def test_a_cached_model_asks_the_hub_nothing(hub, ggufs, source):
    first = contents(opened(source))
    hub.requests.clear()

    assert contents(opened(source)) == first
    assert hub.requests == []


def test_the_cache_is_one_that_other_programs_can_use(hub):
    folder = opened("acme/tiny").folder

    found = huggingface_hub.hf_hub_download("acme/tiny", "config.json", local_files_only=True)

    assert found == str(folder / "config.json")
    assert huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).warnings == []


def test_a_newer_commit_is_used_once_another_program_has_fetched_from_it(hub):
    opened("acme/tiny")
    hub.repositories["acme/tiny"]["sentence_bert_config.json"] = b'{"max_seq_length": 24}'
    fetch_as_another_program(hub, "acme/tiny", ["config.json"])

    checkpoint = opened("acme/tiny")

    assert checkpoint.folder.name == hub.commit("acme/tiny")
    assert hub.downloads == ["sentence_bert_config.json"]


def test_a_folder_that_another_program_fetched_is_completed(hub):
    fetch_as_another_program(hub, "acme/tiny", WEIGHTS)

    opened("acme/tiny")

    assert sorted(hub.downloads) == sorted(SETTINGS)


def test_without_the_hub_such_a_folder_is_used_with_a_warning(hub, caplog):
    fetch_as_another_program(hub, "acme/tiny", WEIGHTS)
    hub.stop()

    with caplog.at_level(logging.WARNING, "inferloom"):
        assert opened("acme/tiny").tensors

    assert "cannot be reached to check" in caplog.text


def test_without_the_hub_a_folder_known_to_lack_a_file_is_refused(hub):
    shutil.rmtree(opened("acme/tiny").folder / "1_Pooling")
    hub.stop()

    with pytest.raises(ModelFileError, match="nor wholly in the cache"):
        opened("acme/tiny")


@pytest.mark.parametrize("wanted", ["Q4_K_M", "q4_k_m", "F16", "tiny-fp16.gguf"])
def test_a_type_or_a_name_picks_one_gguf_with_all_its_parts(hub, ggufs, wanted):
    assert contents(opened(f"acme/tiny-GGUF:{wanted}")) == contents(GGUF_MODEL)
    assert hub.downloads == (["tiny-fp16.gguf"] if "16" in wanted else ggufs)


def test_the_tokenizer_of_a_split_gguf_fetches_its_first_part(hub, ggufs):
    assert inferloom.load_tokenizer("acme/tiny-GGUF:Q4_K_M").encode("a") == [97]
    assert hub.downloads == ggufs[:1]


def test_a_gguf_that_another_program_fetched_needs_no_hub(hub, ggufs):
    fetch_as_another_program(hub, "acme/tiny-GGUF", ggufs)

    assert opened("acme/tiny-GGUF:Q4_K_M").tensors
    assert hub.requests == []


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "acme/tiny-GGUF",
            "tiny-GGUF:Q4_K_M. It has: Q4_K_M, a-Q8_0.gguf, b-Q8_0.gguf, BF16, F16, Q4_K",
        ),
        ("acme/tiny-GGUF:Q4KM", "Did you mean 'Q4_K_M'"),
        ("acme/tiny-GGUF:Q8_0", "several Q8_0 files.*a-Q8_0.gguf, b-Q8_0.gguf"),
        ("acme/pickled:Q8_0", "holds no GGUF file"),
        ("acme/pickled", "only as pytorch_model.bin"),
        ("acme/absent", "neither a file or folder here nor a model on the hub.*HF_TOKEN"),
    ],
)
def test_what_cannot_be_loaded_is_explained_before_any_download(hub, ggufs, source, message):
    hub.repositories["acme/pickled"] = {"config.json": b"{}", "pytorch_model.bin": b""}

    with pytest.raises(InferloomError, match=message):
        opened(source)
    assert hub.downloads == []


def test_packed_weights_are_refused_before_they_are_fetched(hub):
    packed = {"quantization_config": {"quant_method": "gptq"}}
    hub.repositories["acme/tiny"]["config.json"] = json.dumps(packed).encode()

    with pytest.raises(InferloomError, match="acme/tiny is quantized with 'gptq'"):
        opened("acme/tiny")
    assert not any(name.endswith(".safetensors") for name in hub.downloads)


def test_a_gated_model_explains_the_token_and_then_takes_it(hub, monkeypatch):
    hub.gated["acme/tiny"] = "hf_made_up"

    with pytest.raises(ModelFileError, match=r"acme/tiny is gated. Accept its terms.*HF_TOKEN"):
        opened("acme/tiny")

    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    assert opened("acme/tiny").tensors


def test_a_refused_connection_is_reported_without_retrying(hub, monkeypatch):
    hub.stop()
    monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail("it waited to try again"))

    with pytest.raises(ModelFileError, match=f"{hub.url} cannot be reached: .*refused"):
        opened("acme/tiny")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((503, b""), "cannot be reached: it answered 503"),
        ((403, b""), "refused acme/tiny: it answered 403.*HF_TOKEN"),
        ((404, b""), "cannot be found here or on the hub"),
        ((200, b"<html>Sign in to use this network</html>"), "not a model's description"),
        ((200, b'{"id": "acme/tiny"}'), "names no commit"),
    ],
)
def test_an_odd_answer_is_reported(hub, answer, message):
    hub.answer = answer

    with pytest.raises(ModelFileError, match=message):
        opened("acme/tiny")


def test_offline_mode_is_named_and_obeyed(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    with pytest.raises(ModelFileError, match="HF_HUB_OFFLINE is set"):
        opened("acme/tiny")
    assert hub.requests == []


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")

    with pytest.raises(ModelFileError, match=r"Cannot store acme/tiny in .*HF_HOME"):
        opened("acme/tiny")


def test_a_mistyped_folder_that_looks_like_an_id_gets_the_nearest_name(hub, tmp_path):
    (tmp_path / "models" / "smollm2").mkdir(parents=True)

    with pytest.raises(ModelFileError, match=r"neither a file .* Did you mean 'models/smollm2'"):
        opened("models/smolm2")


@pytest.mark.parametrize("source", ["models/tiny.gguf", "./acme/tiny", "a/b/c", "tiny", "../tiny"])
def test_a_mistyped_path_that_is_no_id_stays_on_this_machine(hub, source):
    with pytest.raises(ModelFileError, match="does not exist"):
        opened(source)
    assert hub.requests == []


def test_a_local_folder_comes_before_the_id_that_it_looks_like(hub, tmp_path):
    (tmp_path / "acme").mkdir()
    write_folder(tmp_path / "acme" / "tiny", WEIGHTS)

    assert opened("acme/tiny").tensors
    assert hub.requests == []
