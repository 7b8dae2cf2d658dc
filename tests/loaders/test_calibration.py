"""`convert --calibrate`, `--imatrix` and `--size`, on tiny models."""

import re
import shutil
from pathlib import Path

import attrs
import numpy as np
import pytest

import inferloom
from inferloom import Tensor
from inferloom._checkpoint.checkpoint import Vocabulary
from inferloom.registry import discover
from inferloom.sources import open_untranslated
from inferloom_calibration import Calibration, _rounding, _windows, calibrated
from inferloom_calibration._late_weights import with_late_weights
from inferloom_calibration._running import Host, StagedModel
from support import cli, llama_cpp
from support.conformance import MODELS
from support.gguf_files import opened, stored, tensor_types
from support.references import load_exact, mean_kl
from support.tiny_hybrids import HybridPlugin, tiny_hybrid
from support.tiny_models import byte_vocabulary, tiny_bert, tiny_llama, tiny_t5, write_gguf

VERSION_1 = Path(__file__).with_name("calibration_version_1")
WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "ate", "fish", "at", "noon"]


def story(seed, words=700):
    return " ".join(np.random.default_rng(seed).choice(WORDS, words))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "story.txt").write_text(story(0))
    return path


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    model = tiny_llama(width=256, feed_forward=256, layers=2, vocabulary=True)
    return write_gguf(model, tmp_path_factory.mktemp("source") / "f32.gguf")


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    model = tiny_llama(experts=5, feed_forward=32, vocabulary=True, context=512)
    return write_gguf(model, tmp_path_factory.mktemp("mixture") / "f32.gguf")


@pytest.fixture(autouse=True)
def short_texts(monkeypatch):
    monkeypatch.setattr(_windows, "_USUAL_TOKENS", 2048)


def convert(source, output, *flags):
    (record,) = cli.run("convert", source, output, "--json", "-t", 1, *flags).records
    assert [each.name for each in output.parent.glob("*.calibration")] == []
    return record


def divergence(source, other):
    ids = list(story(1).encode()[:256])
    with load_exact(source) as first, load_exact(other) as second:
        return mean_kl(first.logits(ids), second.logits(ids))


def output_of(model, ids):
    """None for a classifier or a reranker, which gives nothing for each token."""
    if "generate" not in model.info.jobs:
        return model.token_states(ids) if "embed" in model.info.jobs else None
    if model.info.is_encoder_decoder:
        return model.logits([model._setup.decoder_start_token, *ids[:-1]], source=ids)
    return model.logits(ids)


@pytest.mark.parametrize("make", [*MODELS.values(), tiny_hybrid], ids=[*MODELS, "a plugin's"])
def test_every_architecture_runs_in_stages_and_gains_from_calibration(make, tmp_path):
    model = attrs.evolve(make(), vocabulary=Vocabulary(source="", metadata=byte_vocabulary()))
    registry = discover([HybridPlugin()])
    (path := tmp_path / "text").write_text(story(0).upper())  # whose bytes are below 101
    ids = list(story(1).upper().encode()[:30])

    def in_stages(checkpoint):
        late = with_late_weights(model, checkpoint.tensors)[0]
        staged = StagedModel(late, Host(registry=registry, threads=1))
        return staged.results([np.array(ids, np.int32)])[0]

    exact = in_stages(model)
    with load_exact(model, plugins=[HybridPlugin()]) as loaded:
        if (whole := output_of(loaded, ids)) is not None:
            np.testing.assert_allclose(exact, whole, atol=2e-3)

    asked, settings = Calibration(quantize="Q4_0", text=path), {"threads": 1, "progress": print}
    with calibrated(model, asked, registry, folder=tmp_path / "work", **settings) as result:
        error = np.square(in_stages(result.checkpoint) - exact).sum(axis=1)
    plain = np.square(in_stages(registry.quantizations["Q4_0"].apply(model)) - exact).sum(axis=1)
    assert np.median(error) < 0.9 * np.median(plain)


@pytest.mark.parametrize("recipe", ["Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_M"])
def test_calibration_halves_the_divergence_and_gives_the_same_bytes_again(
    source, text, recipe, tmp_path
):
    plain, first, second = (tmp_path / f"{name}.gguf" for name in "abc")
    convert(source, plain, "--quantize", recipe)
    record = convert(source, first, "--quantize", recipe, "--calibrate", text)
    convert(source, second, "--quantize", recipe, "--calibrate", text, "-t", 3)

    assert record["calibration_tokens"] == 2048
    assert divergence(source, first) < 0.5 * divergence(source, plain)
    assert first.read_bytes() == second.read_bytes()


def test_first_tokens_are_calibrated_too_unless_all_texts_start_alike():
    windows = np.random.default_rng(0).integers(1000, size=(8, 512))
    first_tokens = _windows.first_tokens(windows)
    assert first_tokens.shape == (384, 1) and len(np.unique(first_tokens)) == 384
    assert np.isin(first_tokens, windows).all()
    windows[:, 0] = 1
    assert not len(_windows.first_tokens(windows))


def test_first_tokens_change_the_rounding_and_not_the_importance(
    mixture, text, tmp_path, monkeypatch
):
    def run(name):
        output, matrix = tmp_path / f"{name}.gguf", tmp_path / f"{name}.imatrix"
        convert(
            mixture, output, "--quantize", "Q4_0", "--calibrate", text, "--save-imatrix", matrix
        )
        tensors = open_untranslated(matrix, discover()).tensors
        return output.read_bytes(), tensors["blk.0.attn_q.weight.in_sum2"].to_numpy().tolist()

    with_them = run("with")
    monkeypatch.setattr(_windows, "_FIRST_TOKENS", 0)
    without = run("without")
    assert with_them[0] != without[0] and with_them[1] == without[1]


def test_without_a_file_the_model_writes_the_same_text_each_time(mixture, tmp_path):
    first, second, plain = (tmp_path / f"{name}.gguf" for name in "abc")
    assert (
        convert(mixture, first, "--quantize", "Q4_0", "--calibrate")["calibration_tokens"] == 2048
    )
    convert(mixture, second, "--calibrate", "--quantize", "Q4_0", "-t", 2)
    convert(mixture, plain, "--quantize", "Q4_0")

    assert first.read_bytes() == second.read_bytes() != plain.read_bytes()


def stop_after(monkeypatch, count):
    """Returns the groups of matrices that get calibrated."""
    groups, calibrate = [], _rounding.Calibrator._calibrate

    def counted(self, node, group, *values):
        if len(groups) == count:
            raise KeyboardInterrupt
        groups.append([each.source.name for each in group])
        calibrate(self, node, group, *values)

    monkeypatch.setattr(_rounding.Calibrator, "_calibrate", counted)
    return groups


@pytest.mark.parametrize(
    "flags", [("--quantize", "Q4_0"), ("--size", "110K")], ids=["type", "size"]
)
def test_a_stopped_run_goes_on_to_the_same_bytes(mixture, text, flags, tmp_path, monkeypatch):
    whole, output, flags = tmp_path / "a.gguf", tmp_path / "b.gguf", (*flags, "--calibrate", text)
    with monkeypatch.context() as patch:
        all_groups = stop_after(patch, None)
        convert(mixture, whole, *flags)
    with monkeypatch.context() as patch:
        stop_after(patch, len(all_groups) - 3)
        cli.run("convert", mixture, output, *flags, code=130)
    assert not output.exists()
    assert "unfinished calibration with another" in cli.refusal(
        "convert", mixture, output, "--quantize", "Q5_0", "--calibrate", text
    )

    rest = stop_after(monkeypatch, None)
    convert(mixture, output, *flags)

    assert rest == all_groups[-3:] and output.read_bytes() == whole.read_bytes()


def test_a_stopped_run_of_version_1_goes_on(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    kept = (folder / "out.gguf.calibration" / "blk.0.attn_q.weight.rows").read_bytes()
    flags = ("--quantize", "Q4_0", "--calibrate", folder / "text.txt")

    done = cli.run("convert", folder / "source.gguf", folder / "out.gguf", *flags)

    assert "Going on with the unfinished calibration" in done.err
    assert stored(opened(folder / "out.gguf").tensors["blk.0.attn_q.weight"]) == kept


@pytest.mark.parametrize("damaged", ["blk.0.attn_q.weight.rows", "blk.0.attn_q.weight.npz"])
def test_a_damaged_folder_is_named(damaged, tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    (folder / "out.gguf.calibration" / damaged).write_bytes(b"PK")
    flags = ("--quantize", "Q4_0", "--calibrate", folder / "text.txt")

    message = cli.refusal("convert", folder / "source.gguf", folder / "out.gguf", *flags)

    assert f"{damaged} is damaged. Remove" in message


def test_a_size_is_met_closely_and_beats_the_recipe_of_that_size(source, text, tmp_path):
    fixed, sized = tmp_path / "a.gguf", tmp_path / "b.gguf"
    size = convert(source, fixed, "--quantize", "Q3_K_M", "--calibrate", text)["bytes"]

    record = convert(source, sized, "--size", size, "--calibrate", text)

    assert 0.98 * size < record["bytes"] == sized.stat().st_size <= size
    assert divergence(source, sized) < divergence(source, fixed)
    assert record["held_out_divergence"] == pytest.approx(divergence(source, sized), rel=0.3)


def test_a_size_that_cannot_be_met_names_the_smallest_that_can(source, text, tmp_path):
    output = tmp_path / "a.gguf"
    message = cli.refusal("convert", source, output, "--size", "1K", "--calibrate", text)
    smallest = int(re.search(r"smallest takes ([\d,]+\d)", message)[1].replace(",", ""))

    assert "No file" in cli.refusal("convert", source, output, "--size", smallest - 1)
    assert convert(source, output, "--size", smallest, "--calibrate", text)["bytes"] == smallest


@pytest.mark.parametrize("make", [tiny_bert, tiny_t5])
def test_an_encoder_needs_a_file(make, text, tmp_path):
    source = write_gguf(make(vocabulary=True), tmp_path / "source.gguf")
    output = tmp_path / "a.gguf"

    assert "cannot write a text" in cli.refusal("convert", source, output, "--size", "1M")
    assert (
        "held out, its"
        in cli.run("convert", source, output, "--size", "1M", "--calibrate", text).out
    )


def test_an_expert_that_is_never_reached_is_named_and_rounded_plainly(text, tmp_path):
    model = tiny_llama(experts=5, layers=1, feed_forward=32, vocabulary=True)
    router = np.tile(np.random.default_rng(0).normal(size=64), (5, 1))  # a tie goes to the first
    model = model.with_tensors({"blk.0.ffn_gate_inp.weight": Tensor.from_array("", router)})
    source, output = write_gguf(model, tmp_path / "source.gguf"), tmp_path / "a.gguf"

    done = cli.run("convert", source, output, "--quantize", "Q4_0", "--calibrate", text)

    assert "never reached 9 matrices of experts, such as expert 2 of blk.0.ffn_" in done.err
    ours, exact = (
        each.tensors["blk.0.ffn_up_exps.weight"].to_numpy()[4] for each in (opened(output), model)
    )
    assert np.linalg.norm(ours - exact) < 0.09 * np.linalg.norm(exact)


@pytest.fixture(scope="module")
def their_matrices(mixture, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("imatrix")
    for form in ("gguf", "dat"):
        flags = ["-o", folder / f"imatrix.{form}", "--output-format", form, "--no-ppl", "-c", 512]
        llama_cpp.run("llama-imatrix", "-m", mixture, "-f", text, "-t", 1, "--chunks", 4, *flags)
    return folder


@pytest.mark.reference
def test_our_importance_matrix_is_llama_cpps_and_it_can_use_it(mixture, their_matrices, tmp_path):
    (text := tmp_path / "text.txt").write_text(story(0)[:2048])
    convert(
        mixture, tmp_path / "a.gguf", "--calibrate", text, "--save-imatrix", tmp_path / "ours.gguf"
    )
    ours, theirs = (
        open_untranslated(path, discover())
        for path in (tmp_path / "ours.gguf", their_matrices / "imatrix.gguf")
    )

    assert theirs.tensors.keys() <= ours.tensors.keys() and len(theirs.tensors) > 20
    for name, tensor in theirs.tensors.items():
        found = ours.tensors[name].to_numpy().reshape(tensor.shape)
        # A near tie may send a token to another expert.
        assert np.linalg.norm(found - tensor.to_numpy()) < 0.01 * np.linalg.norm(found), name
    for key in ("general.type", "imatrix.chunk_count", "imatrix.chunk_size"):
        assert ours.metadata[key] == theirs.metadata[key]
    flags = ("--imatrix", tmp_path / "ours.gguf", mixture, tmp_path / "b.gguf", "Q4_0", 1)
    llama_cpp.run("llama-quantize", *flags)
    assert opened(tmp_path / "b.gguf").metadata["quantize.imatrix.entries_count"] > 10


@pytest.mark.reference
def test_both_forms_of_llama_cpps_matrix_weight_the_rounding_alike(
    mixture, their_matrices, tmp_path
):
    sums = open_untranslated(their_matrices / "imatrix.gguf", discover()).tensors
    name = "blk.1.ffn_down_exps.weight"
    importance = sums[f"{name}.in_sum2"].to_numpy()[:, None]

    def cost(path):
        error = opened(path).tensors[name].to_numpy() - opened(mixture).tensors[name].to_numpy()
        return (importance * error**2).sum()

    for form in ("gguf", "dat"):
        flags = ("--quantize", "Q4_0", "--imatrix", their_matrices / f"imatrix.{form}")
        convert(mixture, tmp_path / f"{form}.gguf", *flags)
    flags = (
        "--imatrix",
        their_matrices / "imatrix.gguf",
        mixture,
        tmp_path / "theirs.gguf",
        "Q4_0",
    )
    llama_cpp.run("llama-quantize", *flags, 1)

    assert cost(tmp_path / "dat.gguf") == pytest.approx(cost(tmp_path / "gguf.gguf"), rel=1e-3)
    assert cost(tmp_path / "gguf.gguf") < cost(tmp_path / "theirs.gguf")


@pytest.mark.reference
@pytest.mark.parametrize("recipe", ["Q4_0", "Q5_0", "IQ4_XS"])
def test_calibrated_types_are_llama_quantizes_with_a_matrix(recipe, text, tmp_path):
    model = tiny_llama(width=32, layers=9, feed_forward=256, vocabulary=True)
    source, matrix = write_gguf(model, tmp_path / "source.gguf"), tmp_path / "imatrix.gguf"
    convert(
        source,
        tmp_path / "a.gguf",
        "--quantize",
        recipe,
        "--calibrate",
        text,
        "--save-imatrix",
        matrix,
    )
    llama_cpp.run("llama-quantize", "--imatrix", matrix, source, tmp_path / "b.gguf", recipe, 1)

    assert tensor_types(opened(tmp_path / "a.gguf")) == tensor_types(opened(tmp_path / "b.gguf"))
    assert tensor_types(opened(tmp_path / "a.gguf")) != tensor_types(
        opened(source, quantize=recipe)
    )


def test_a_matrix_of_another_model_and_a_damaged_one_are_refused(source, mixture, text, tmp_path):
    matrix, output = tmp_path / "imatrix.gguf", tmp_path / "a.gguf"
    convert(source, output, "--calibrate", text, "--save-imatrix", matrix)
    flags = ("--quantize", "Q4_0", "--imatrix")

    assert "is for another model" in cli.refusal("convert", mixture, output, *flags, matrix)
    for other in (text, source):
        assert "is no importance matrix" in cli.refusal("convert", mixture, output, *flags, other)
    assert "Cannot read" in cli.refusal("convert", mixture, output, *flags, tmp_path / "none")


@pytest.mark.parametrize(
    ("flags", "message", "code"),
    [
        (["--calibrate"], "needs --quantize, --size or", 2),
        (["--quantize", "Q4_0", "--calibrate", ""], "name is empty", 2),
        (["--quantize", "Q4_0", "--save-imatrix", "x"], "so it needs that", 2),
        (["--quantize", "Q4_0", "--calibrate", "--imatrix", "x"], "not both", 2),
        (["--size", "lots"], "no number of bytes", 2),
        (["--size", "1G", "--quantize", "Q4_0"], "--size chooses the types", 1),
        (["--size", "1G", "--imatrix", "x"], "--imatrix needs --quantize", 1),
        (["--quantize", "Q4_0", "--calibrate", "no such file"], "no such file", 1),
    ],
)
def test_flags_that_make_no_sense_are_refused(source, flags, message, code, tmp_path):
    assert message in cli.refusal("convert", source, tmp_path / "a.gguf", *flags, code=code)
    assert not list(tmp_path.iterdir())


def test_a_text_that_is_too_short_is_refused_with_its_count(source, tmp_path):
    (text := tmp_path / "short.txt").write_text("a" * 500)
    flags = ("--quantize", "Q4_0", "--calibrate", text)

    message = cli.refusal("convert", source, tmp_path / "a.gguf", *flags)

    assert "has 500 tokens, but calibration needs at least 2,048" in message


def test_a_long_text_is_sampled_from_its_start_to_its_end():
    tokenizer = inferloom.load_tokenizer(tiny_llama(vocabulary=True))
    text = "".join(letter * 600_000 for letter in "abcdefgh")

    windows = _windows.windows_of_text(text, "", tokenizer, 256, 2048)

    assert bytes(windows[:, 0].tolist()) == b"abcdefgh"


def test_compare_calibrates_beside_the_plain_recipe_and_shows_the_types(mixture, text, tmp_path):
    (other := tmp_path / "other.txt").write_text(story(1))
    flags = ("--quantize", "Q4_K_M", "--calibrate", text, "-f", other, "-c", 128, "--chunks", 4)
    flags += ("-t", 1, "--checkpoint", tmp_path / "run")

    (record,) = cli.run("compare", mixture, *flags, "--json").records
    _, plain, better = record["rows"]

    assert (better["name"], better["quantize"]) == ("Q4_K_M calibrated", "Q4_K_M")
    assert better["kl_mean"] < 0.8 * plain["kl_mean"]
    # Rows of 64 and 32 suit no K type.
    assert set(plain["tensor_types"]) == set(better["tensor_types"]) == {"F32", "Q5_0", "Q8_0"}
    assert re.search(r"types of Q4_K_M +\d+ Q5_0, ", cli.run("compare", mixture, *flags).out)
