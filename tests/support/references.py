"""transformers and llama.cpp as oracles for whole models."""

import copy
import json
import string

import attrs
import numpy as np
import pytest
from numpy.testing import assert_allclose

import inferloom
from inferloom import Vocabulary
from inferloom.registry import discover
from inferloom.sources import open_checkpoint
from support import assets, cli, llama_cpp, tiny_models

BACKENDS = ("numpy", "cpu")
on_both_backends = pytest.mark.parametrize("backend", BACKENDS)
ALL_BACKENDS = (*BACKENDS, "torch", "cuda")
"""`cuda` needs the fixture `gpu`."""

# The byte vocabulary has one token for each of these characters.
BYTE_TEXT = "Sphinx of black quartz, judge my vow; then pack my box with five dozen jugs."
BYTE_IDS = list(BYTE_TEXT.encode())

BERT_GEOMETRY = {
    "vocab_size": tiny_models.BYTE_VOCABULARY_SIZE,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 128,
}


def load(source, backend="numpy", **options):
    return inferloom.load(source, backend=backend, threads=1, **options)


def load_exact(source, backend="numpy", **options):
    """Load with a cache that does not round."""
    return load(source, backend, cache_type_k="f32", cache_type_v="f32", **options)


def exact_logits(source, backend="numpy", ids=BYTE_IDS, **options):
    with load_exact(source, backend, **options) as model:
        return model.logits(ids)


def assert_logits(source, expected, backend="numpy", **options):
    assert_allclose(exact_logits(source, backend, **options), expected, atol=1e-3)


def log_softmax(logits):
    shifted = np.asarray(logits, np.float64) - np.max(logits, axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def mean_kl(expected_logits, actual_logits):
    expected, actual = log_softmax(expected_logits), log_softmax(actual_logits)
    return (np.exp(expected) * (expected - actual)).sum(axis=-1).mean()


def typical_error(logits, expected):
    """The median over tokens, since rounding sends a few to other experts."""
    return np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1))


def assert_same_distributions(expected_logits, actual_logits):
    divergence = mean_kl(expected_logits, actual_logits)
    print(f"KL divergence {divergence:.1e}")
    assert divergence < 1e-4


def assert_bits_do_not_depend_on_the_batch(source, **options):
    """On `cpu`: texts alone and whole, against all at once, cut into steps, on three threads."""
    pairs = [(BYTE_IDS[start : start + 2], BYTE_IDS[start + 2 :]) for start in (0, 31, 60, 73)]
    with load(source, "cpu", **options) as model:
        alone = [model.score(*pair).token_logprobs for pair in pairs]
    with inferloom.load(source, backend="cpu", threads=3, step_tokens=13, **options) as model:
        assert [score.token_logprobs for score in model.score_each(pairs)] == alone


def cosines(expected, actual):
    norms = np.linalg.norm(expected, axis=-1) * np.linalg.norm(actual, axis=-1)
    return (np.asarray(expected) * actual).sum(axis=-1) / norms


def wikitext_paragraphs():
    lines = assets.shared_data("wiki.test.raw").read_text(encoding="utf-8").splitlines()
    return [line.strip() for line in lines if len(line) > 100]


def pretrained(class_name, folder):
    import torch
    import transformers

    return getattr(transformers, class_name).from_pretrained(folder, dtype=torch.float32).eval()


def random_model(class_name, folder, **settings):
    """Save a transformers model whose every weight matters to the result, and return it."""
    import torch
    import transformers

    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**copy.deepcopy(settings))).eval()
    model.set_experts_implementation("eager")  # the default one refuses awkward sizes
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        if name.endswith(".q.weight"):  # T5 does not scale its scores.
            values *= 0.3
        if parameter.ndim == 1:
            values = 0.3 * values + name.endswith("weight")
        elif "relative_attention_bias" not in name:
            values *= 1.5 * parameter.shape[-1 if ".experts." in name else 1] ** -0.5
        parameter.data.copy_(values)
    model.save_pretrained(folder)
    return model


def random_bert(folder, class_name="BertModel", **settings):
    """Save an encoder with a cased vocabulary of single letters."""
    save_letter_vocabulary(folder)
    return random_model(class_name, folder, **BERT_GEOMETRY | settings)


def save_letter_vocabulary(folder):
    from transformers import BertTokenizer

    pieces = [prefix + letter for prefix in ("", "##") for letter in string.ascii_letters]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(folder)


def forward(model, ids, **inputs):
    """The first output of a transformers model for one sequence: logits, or else states."""
    import torch

    with torch.no_grad():
        tensors = {name: torch.tensor([values]) for name, values in inputs.items()}
        return model(torch.tensor([ids]), **tensors)[0][0].numpy()


def continuation(model, ids, **options):
    """What transformers generates, less the prompt or start token and the end token."""
    import torch

    prompt = torch.tensor([ids])
    mask = torch.ones_like(prompt)
    tokens = model.generate(prompt, attention_mask=mask, do_sample=False, **options)[0].tolist()
    tokens = tokens[1 if model.config.is_encoder_decoder else len(ids) :]
    return tokens[:-1] if tokens[-1] == model.generation_config.eos_token_id else tokens


def edit_json(path, remove=(), **changes):
    values = json.loads(path.read_text()) if path.exists() else {}
    kept = {key: value for key, value in values.items() if key not in remove}
    path.write_text(json.dumps(kept | changes))


def edit_weights(folder, edit):
    """`edit` changes a dict of the folder's arrays in place."""
    from safetensors.numpy import load_file, save_file

    arrays = load_file(folder / "model.safetensors")
    edit(arrays)
    (folder / "model.safetensors").unlink()  # it may be mapped
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    save_file(contiguous, folder / "model.safetensors", {"format": "pt"})


def converted(folder, path, plugins=(), **vocabulary_options):
    """Write the view that an architecture has of a folder, with the byte vocabulary."""
    keys = tiny_models.byte_vocabulary(**vocabulary_options)
    view = open_checkpoint(folder, discover(plugins))
    vocabulary = Vocabulary(source=view.source, metadata=keys)
    return tiny_models.write_gguf(attrs.evolve(view, vocabulary=vocabulary), path)


def with_its_gguf(folder, *flags):
    """The folder, and what `inferloom convert` makes of it, with the folder's own tokenizer."""
    cli.run("convert", folder, folder / "model.gguf", *flags)
    return folder, folder / "model.gguf"


def check_decoder(reference, folder):
    """Compare a saved model and its GGUF with transformers; return that file and the logits."""
    expected = forward(reference, BYTE_IDS)
    reference.generation_config.eos_token_id = None
    greedy = continuation(reference, BYTE_IDS, max_new_tokens=8)
    gguf = converted(folder, folder / "model.gguf")

    for backend in BACKENDS:
        with load(folder, backend) as model:
            assert_same_distributions(expected, model.logits(BYTE_IDS))
            assert model.generate(BYTE_IDS, max_tokens=8, temperature=0).tokens == greedy
        with load_exact(gguf, backend) as model:
            assert_allclose(model.logits(BYTE_IDS), expected, atol=1e-3)
    return gguf, expected


def llama_cpp_logits(path, *arguments, bos=None):
    """llama.cpp's logits for `BYTE_TEXT`, from a model with the byte vocabulary.

    A `bos` that the model adds takes the first character's place.
    """
    import gguf

    text, ids = (BYTE_TEXT, BYTE_IDS) if bos is None else (BYTE_TEXT[1:], [bos, *BYTE_IDS[1:]])
    results = path.with_suffix(".results")
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    llama_cpp.run(
        "llama-results", "-m", path, "-p", text, "-o", results, "-t", 1, *exact, *arguments
    )
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(results).tensors}
    assert tensors["tokens"].tolist() == ids
    return tensors["logits"].reshape(len(ids), -1)


def llama_cpp_embeddings(path, texts, *arguments):
    """llama.cpp's unit vectors for texts of one line each, of up to 1,024 tokens."""
    prompt = ["-p", "\n".join(texts), "--embd-output-format", "array"]
    sizes = ["-c", 1024, "-b", 1024, "-ub", 1024, "-t", 1, "-fa", "off"]
    done = llama_cpp.run("llama-embedding", "-m", path, *prompt, *sizes, *arguments)
    return np.array(json.loads(done.stdout))
