import json
import logging
import os
import shutil
import socket
import types

import attrs
import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants

import inferloom
from inferloom.errors import InferloomError, InvalidInput, ModelFileError, UnsupportedModel
from inferloom_hub import _loader, _remote
from inferloom_llama_cpp import Llama
from support import cli, pickling_cluster, serving
from support.gguf_files import (
    contents,
    folder_files,
    llama_arrays,
    opened,
    safetensors_bytes,
    tokenizer_file,
    write_folder,
    write_gguf_parts,
)
from support.mock_hub import MockHub
from support.tiny_models import tiny_llama, write_gguf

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
        ("acme/tiny-GGUF:Q2_K", "It has: Q4_K_M, a-Q8_0.gguf, b-Q8_0.gguf, BF16, F16, Q4_K"),
        ("acme/tiny@v1", "give that as revision="),
        ("acme/tiny-GGUF:Q4KM", "Did you mean 'Q4_K_M'"),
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
        ((500, b""), "cannot be reached: it answered 500"),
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


def gguf_bytes(model, folder):
    return write_gguf_parts(model, folder / "scratch.gguf")[0].read_bytes()


@pytest.mark.parametrize(
    ("wanted", "names"),
    [
        ("", "m-Q4_K_M m-F16 m-Q8_0"),
        ("", "m-Q8_0 m-F16 m-Q4_0"),
        ("", "m-F16 m-Q4_0 a-imatrix-Q8_0 mmproj-Q8_0"),
        (":gguf", "m.q4_k_m dflash-m-Q4_K_M dspark-m-Q4_K_M eagle3-m-Q4_K_M a-mtp-Q4_K_M"),
        (":Q4_K_XL", "m-UD-Q4_K_XL m-Q4_K_M"),
        (":F16", "m-F16 m-BF16"),
        (":Q8_0", "a-Q8_0 b-Q8_0"),
        (":Q8_0", "m-Q8_0 z/m-Q8_0-00001-of-00002 z/m-Q8_0-00002-of-00002"),
        ("", "m_q4_k_m m_f16"),
        (":Q4_0", "m_q4_0 m_q8_0"),
        (":Q4_0", "m-imatrix-Q4_0 m-Q8_0"),
    ],
)
def test_the_gguf_is_llama_cpps_choice_or_else_a_looser_match(hub, tmp_path, wanted, names):
    right, *others = (f"{name}.gguf" for name in names.split())
    files = dict.fromkeys(others, b"unwanted") | {right: gguf_bytes(GGUF_MODEL, tmp_path)}
    hub.repositories["acme/m"] = files

    assert opened(f"acme/m{wanted}").tensors
    assert hub.downloads == [right]


def test_hf_takes_a_gguf_even_beside_safetensors(hub, tmp_path):
    hub.repositories["acme/tiny"]["tiny-Q8_0.gguf"] = gguf_bytes(GGUF_MODEL, tmp_path)

    cli.run("info", "-hf", "acme/tiny")

    assert hub.downloads == ["tiny-Q8_0.gguf"]


def test_hf_names_the_model_by_the_type_that_it_chose(hub, ggufs, tmp_path, monkeypatch):
    hub.repositories["acme/m-F16-GGUF"] = {"m.gguf": gguf_bytes(GGUF_MODEL, tmp_path)}
    hub.repositories["acme/tiny"]["tiny-Q8_0.gguf"] = gguf_bytes(GGUF_MODEL, tmp_path)
    names = ["acme/tiny-GGUF:Q4_K_M", "acme/tiny:Q8_0", "acme/m-F16-GGUF:GGUF"]
    flags = [f"--hf-repo={name.partition(':')[0]}" for name in names]
    assert [cli.run("info", flag, "--json").records[0]["source"] for flag in flags] == names

    offline = os.environ | {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}
    with serving.launch(*flags, "-t", 1, env=offline) as server:
        monkeypatch.undo()  # only the mock hub could be reached
        assert [model["id"] for model in server.get("/v1/models").json()["data"]] == names


def test_the_default_type_does_not_depend_on_what_another_program_fetched(hub, ggufs):
    fetch_as_another_program(hub, "acme/tiny-GGUF", ["tiny-fp16.gguf"])

    opened("acme/tiny-GGUF:GGUF")

    assert hub.downloads == ggufs


def test_a_type_stays_usable_offline_after_another_has_moved_the_branch(hub, ggufs):
    opened("acme/tiny-GGUF:F16")
    hub.repositories["acme/tiny-GGUF"]["README.md"] = b"new"
    opened("acme/tiny-GGUF:Q4_K_M")
    hub.stop()

    assert opened("acme/tiny-GGUF:F16").tensors


def test_a_cached_folder_is_used_when_the_hub_gives_no_access(hub, caplog):
    fetch_as_another_program(hub, "acme/tiny", WEIGHTS)
    del hub.repositories["acme/tiny"]

    assert opened("acme/tiny").tensors
    assert "gives no access" in caplog.text


def with_config(**changes):
    return {"config.json": json.dumps(json.loads(WEIGHTS["config.json"]) | changes).encode()}


LSTM = {"modules.json": json.dumps([TRANSFORMER, POOLING, {"type": "LSTM"}]).encode()}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (with_config(model_type="no_such"), "acme/tiny has the model_type 'no_such'"),
        (with_config(rope_scaling={"type": "odd"}), "'odd'"),
        (with_config(model_type="gemma3", use_bidirectional_attention=True), "bidirectional"),
        (LSTM, "LSTM"),
        (LSTM | with_config(model_type="bert"), "LSTM"),
    ],
)
def test_an_unsupported_folder_is_refused_before_its_weights(hub, files, message):
    hub.repositories["acme/tiny"] |= files

    with pytest.raises(UnsupportedModel, match=message):
        inferloom.load("acme/tiny")
    assert not any(name.endswith(".safetensors") for name in hub.downloads)


def test_a_plugins_architecture_is_supported_though_it_asks_for_tensors(hub):
    llama = inferloom.registry.discover().architectures["llama"]

    def from_huggingface(checkpoint):
        if "model.norm.weight" not in checkpoint.tensors:
            raise UnsupportedModel("It has no norm.")
        return llama.from_huggingface(checkpoint)

    class Plugin:
        @inferloom.hookimpl
        def inferloom_architectures(self):
            changes = {"model_types": ("mine",), "from_huggingface": from_huggingface}
            return [attrs.evolve(llama, name="mine", **changes)]

    hub.repositories["acme/tiny"] |= with_config(model_type="mine")

    with inferloom.load("acme/tiny", backend="numpy", plugins=[Plugin()]) as model:
        assert "embed" in model.info.jobs


@pytest.fixture
def large_gguf(hub, tmp_path, monkeypatch):
    """Publishes the tiny model with other keys. Its header is what is fetched of a large file."""
    monkeypatch.setattr(_loader, "HEADER_BYTES", 1 << 14)

    def publish(changes):
        model = attrs.evolve(GGUF_MODEL, metadata=GGUF_MODEL.metadata | changes)
        hub.repositories["acme/large"] = {"large-Q8_0.gguf": gguf_bytes(model, tmp_path)}

    return publish


@pytest.mark.parametrize("obeys_ranges", [True, False])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "no-such"}, "has the architecture 'no-such'"),
        ({"general.architecture": "qwen3", "qwen3.expert_count": 4}, "sets 'qwen3.expert_count'"),
        ({"tokenizer.ggml.pre": "no-such"}, "names the unknown pre-tokenizer"),
        ({"prism.hadamard.version": 1}, "cannot be run: 'prism.hadamard.version'"),
    ],
)
def test_an_unsupported_gguf_is_refused_after_its_header(
    hub, large_gguf, changes, message, obeys_ranges
):
    large_gguf(changes)
    hub.obeys_ranges = obeys_ranges

    with pytest.raises(UnsupportedModel, match=f"acme/large {message}"):
        inferloom.load("acme/large")
    assert (hub.partial_downloads, hub.downloads) == (["large-Q8_0.gguf"], [])


def test_an_override_counts_in_the_check_of_a_header(hub, large_gguf):
    large_gguf({"tokenizer.ggml.pre": "no-such"})

    assert opened("acme/large", overrides={"tokenizer.ggml.pre": "gpt-2"}).tensors


def test_a_header_too_long_to_check_stops_nothing(hub, large_gguf):
    large_gguf({"general.description": "long " * 5000})

    assert opened("acme/large").tensors
    assert hub.partial_downloads == hub.downloads


def test_a_gated_gguf_still_explains_the_token(hub, large_gguf, monkeypatch):
    large_gguf({"general.architecture": "no-such"})
    hub.gated["acme/large"] = "hf_made_up"

    with pytest.raises(ModelFileError, match="is gated"):
        opened("acme/large")
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    with pytest.raises(UnsupportedModel):
        opened("acme/large")


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each wait for the hub, on a clock that only those waits move."""
    seconds = []
    clock = types.SimpleNamespace(sleep=seconds.append, monotonic=lambda: sum(seconds))
    monkeypatch.setattr(_remote, "time", clock)
    return seconds


def test_a_busy_hub_is_asked_again_when_it_says(hub, waits):
    hub.busy = [(503, {}), (429, {"Retry-After": "7"}), (503, {"Retry-After": "soon"})]

    assert opened("acme/tiny").tensors
    assert waits == [1, 7, 4]


@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [(503, {}, [1, 2, 4, 8]), (429, {}, [1, 2, 4, 8]), (429, {"Retry-After": "3600"}, [])],
)
def test_a_hub_that_stays_busy_is_given_up(hub, waits, status, headers, expected):
    hub.busy = [(status, headers)] * 100

    with pytest.raises(ModelFileError, match=f"it answered {status}"):
        opened("acme/tiny")
    assert waits == expected


@pytest.fixture
def old_commit(hub):
    """A good model, also under two refs. The main branch has since become unreadable."""
    del hub.repositories["acme/tiny"]["modules.json"]
    commit = hub.pin("acme/tiny", "v1.0", "refs/pr/7")
    hub.repositories["acme/tiny"] = {"README.md": b"gone"}
    return commit


@pytest.mark.parametrize("ref", [None, "v1.0", "refs/pr/7"])
def test_a_revision_is_fetched_and_then_needs_no_hub(hub, old_commit, ref):
    revision = ref or old_commit
    assert opened("acme/tiny", revision=revision).folder.name == old_commit
    hub.requests.clear()

    for each in (revision, old_commit):
        inferloom.load("acme/tiny", revision=each, backend="numpy").close()
        assert inferloom.load_tokenizer("acme/tiny", revision=each).encode("a") == [97]
    assert hub.requests == []
    assert huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).warnings == []


def test_revisions_never_stand_in_for_each_other(hub, old_commit):
    opened("acme/tiny", revision="v1.0")
    hub.stop()

    for revision in (None, "refs/pr/7", "0" * 40):
        with pytest.raises(ModelFileError, match="nor wholly in the cache"):
            opened("acme/tiny", revision=revision)


def test_a_mirror_that_ignores_the_commit_is_refused(hub):
    hub.answer = (200, json.dumps({"id": "acme/tiny", "sha": "1" * 40}).encode())

    with pytest.raises(ModelFileError, match="about another commit"):
        opened("acme/tiny", revision="0" * 40)


def test_a_revision_that_the_hub_lacks_is_named(hub):
    with pytest.raises(ModelFileError, match="acme/tiny has no commit, branch or tag 'v9'"):
        opened("acme/tiny", revision="v9")


@pytest.mark.parametrize("revision", ["", "../x", "/x", "a b", "a\\b", 7])
def test_what_is_no_revision_is_refused_at_once(hub, revision):
    with pytest.raises(InvalidInput, match="revision="):
        opened("acme/tiny", revision=revision)
    assert hub.requests == []


def test_a_local_source_has_no_revisions(tmp_path):
    for source in (write_folder(tmp_path, WEIGHTS), GGUF_MODEL):
        for load in (inferloom.load, inferloom.load_tokenizer):
            with pytest.raises(InvalidInput, match="has no revisions"):
                load(source, revision="main")


@pytest.mark.parametrize(
    "command",
    [
        "info -m acme/tiny",
        "tokenize -m acme/tiny -p a",
        "generate -m acme/tiny -p a -n 1",
        "embed -m acme/tiny --lines text.txt -o out.jsonl",
        "perplexity -m acme/tiny -f text.txt -c 16 --checkpoint journal",
        "compare acme/tiny ./local -f text.txt -c 16",
        "convert acme/tiny out.gguf",
        "grammar --regex a -m acme/tiny",
    ],
    ids=lambda command: command.split()[0],
)
def test_a_command_takes_only_the_revision(hub, old_commit, tmp_path, command, monkeypatch):
    (tmp_path / "text.txt").write_text("Some words of text.\n" * 4)
    write_folder(tmp_path / "local", WEIGHTS | {"tokenizer.json": tokenizer_file()})
    monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)  # for compare's processes
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    cli.run(*command.split(), "--revision", "v1.0")

    assert "config.json" in hub.downloads


@pytest.mark.parametrize("command", ["bench", "chat -p a", "rerank -q a -p b", "verify"])
def test_the_other_commands_pass_the_revision_on(hub, command):
    message = cli.refusal(*command.split(), "-m", "acme/tiny", "--revision", "v9")
    assert "has no commit, branch or tag 'v9'" in message


def test_a_clusters_workers_take_the_revision(hub, old_commit, tmp_path, monkeypatch):
    cluster = pickling_cluster.install(monkeypatch)
    (tmp_path / "text.txt").write_text("Some words of text.\n" * 4)
    command = ["perplexity", "-m", "acme/tiny", "--revision", "v1.0", "-f", "text.txt", "-c", 16]

    assert cli.run(*command, "--mock", "there").out == cli.run(*command).out
    assert cluster.blocks


def test_a_run_is_not_resumed_at_another_revision(hub, old_commit, tmp_path):
    hub.repositories["acme/tiny"] = hub.files("acme/tiny", "v1.0") | {"chat_template.jinja": b"x"}
    (tmp_path / "text.txt").write_text("a\nb\n")
    command = ["embed", "-m", "acme/tiny", "--lines", "text.txt", "-o", "out.jsonl", "--resume"]
    cli.run(*command, "--revision", "v1.0")

    cli.run(*command, "--revision", "v1.0")
    assert "revision" in cli.refusal(*command)


def test_llama_cpp_pythons_from_pretrained_takes_a_name_or_a_pattern(hub, tmp_path):
    content = write_gguf(GGUF_MODEL, tmp_path / "a.gguf").read_bytes()
    hub.repositories["acme/one"] = {"tiny-Q8_0.gguf": content, "tiny-F16.gguf": b""}

    for name in ("*Q8_0.gguf", "tiny-Q8_0.gguf"):
        assert Llama.from_pretrained("acme/one", name, n_ctx=32).n_ctx() == 32
    with pytest.raises(InvalidInput, match="2 files of acme/one match"):
        Llama.from_pretrained("acme/one", "*.gguf")


def test_a_dense_module_and_an_adapter_in_a_subfolder_are_fetched(hub):
    with inferloom.load("acme/tiny") as model:
        width = model.info.embedding_width
    dense = {"type": "sentence_transformers.models.Dense", "path": "2_Dense"}
    hub.repositories["acme/dense"] = hub.repositories["acme/tiny"] | {
        "modules.json": json.dumps([TRANSFORMER, POOLING, dense]).encode(),
        "2_Dense/config.json": b"{}",
        "2_Dense/model.safetensors": safetensors_bytes(
            {"linear.weight": np.eye(5, width, dtype="f")}
        ),
    }
    matrix = "base_model.model.model.layers.0.self_attn.o_proj"
    factors = {f"{matrix}.lora_A.weight": (2, width), f"{matrix}.lora_B.weight": (width, 2)}
    hub.repositories["acme/adapters"] = CLUTTER | {
        "legal/adapter_config.json": b'{"peft_type": "LORA"}',
        "legal/adapter_model.safetensors": safetensors_bytes(
            {n: np.eye(*s, dtype="f") for n, s in factors.items()}
        ),
    }

    with inferloom.load("acme/dense", adapters={"legal": "acme/adapters:legal"}) as model:
        adapted, plain = (model.embed([1, 2], adapter=name) for name in ("legal", None))

    assert plain.shape == (5,) and (adapted != plain).any()
    assert not set(hub.downloads) & set(CLUTTER)
    with pytest.raises(ModelFileError, match="holds no LoRA adapter"):
        inferloom.load("acme/tiny", adapters={"legal": "acme/dense:legal"})
