"""Tiny random models of the T5 family, beside transformers."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from inferloom import Config, Tensor
from inferloom.errors import ModelFileError, UnsupportedJob
from inferloom_t5._model import relative_bias
from support import references
from support.references import BACKENDS, continuation, edit_json, forward, load, load_exact
from support.tiny_models import BYTE_VOCABULARY_SIZE, EOS, TURN_END

pytestmark = pytest.mark.reference

GEOMETRY = {
    "vocab_size": BYTE_VOCABULARY_SIZE,
    "d_model": 32,
    "d_kv": 16,
    "num_heads": 3,
    "d_ff": 64,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "decoder_start_token_id": 0,
}
GATED = {"feed_forward_proj": "gated-gelu"}
UNTIED = {"tie_word_embeddings": False}
VARIANTS = {
    "t5": ("T5", {}),
    "flan": ("T5", GATED | UNTIED),
    "erf gelu": ("T5", {"feed_forward_proj": "gelu"}),
    "gated silu": ("T5", {"feed_forward_proj": "gated-silu", "decoder_start_token_id": 5}),
    "short reach": (
        "T5",
        {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 20},
    ),
    "mt5": ("MT5", UNTIED),
    "mt5 tied": ("MT5", {}),
    "umt5": ("UMT5", UNTIED),
    "umt5 tied": ("UMT5", {}),
    "madlad": ("T5", GATED | UNTIED | {"vocab_size": 256000, "pad_token_id": 1, "eos_token_id": 2}),
}


def random_t5(folder, family="T5", **settings):
    import torch

    model = references.random_model(
        f"{family}ForConditionalGeneration", folder, **GEOMETRY | settings
    )
    if settings.get("tie_word_embeddings") is False:
        # transformers 5 ties every new model, and keeps a head apart only if it is stored so.
        model.lm_head.weight = torch.nn.Parameter(model.shared.weight.flip(0))
        model.save_pretrained(folder)
        edit_json(folder / "config.json", remove=["scale_decoder_outputs"], **UNTIED)
    return model


@pytest.mark.parametrize("variant", VARIANTS)
def test_folder_and_its_gguf_match_transformers(variant, rng, tmp_path):
    family, settings = VARIANTS[variant]
    reference = random_t5(tmp_path, family, **settings)
    size = reference.config.vocab_size
    # Past the distance of 128 at which the last bucket starts, where the head allows.
    source = rng.integers(3, size, 150).tolist()
    target = rng.integers(3, size, 140 if size < 1000 else 12).tolist()
    target[0] = reference.config.decoder_start_token_id
    logits = forward(reference, source, decoder_input_ids=target)
    reference.generation_config.eos_token_id = None
    greedy = continuation(reference, source, max_new_tokens=5)
    gguf = references.converted(tmp_path, tmp_path / "model.gguf")

    for backend in BACKENDS:
        with load(tmp_path, backend) as model:
            references.assert_same_distributions(logits, model.logits(target, source=source))
            assert model.generate(source, max_tokens=5).tokens == greedy
        with load_exact(gguf, backend) as model:
            assert_allclose(model.logits(target, source=source), logits, atol=1e-3)
            states = model.token_states(source)
            assert_allclose(states, forward(reference.encoder, source), atol=1e-3)


@pytest.mark.parametrize(
    ("buckets", "reach", "two_sided"),
    list(itertools.product([8, 32, 64], [64, 100, 128, 256, 1024], [True, False])),
)
def test_every_distance_falls_in_the_bucket_that_transformers_gives(buckets, reach, two_sided):
    import torch
    from transformers.models.t5.modeling_t5 import T5Attention

    offsets = np.arange(-2000, 2001)
    expected = T5Attention._relative_position_bucket(
        torch.tensor(offsets), two_sided, buckets, reach
    )
    table = Tensor.from_array("buckets", np.arange(buckets)[:, None])
    config = Config(source="test", values={"inferloom.relative_max_distance": reach})
    (bias,) = relative_bias(table, config, two_sided=two_sided)
    assert_array_equal(bias[np.clip(offsets, -reach, reach) + reach], expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"length_penalty": 0.0},
        {"length_penalty": 2.0, "early_stopping": True},
        {"length_penalty": 0.8, "early_stopping": "never"},
    ],
    ids=str,
)
def test_beams_that_end_at_different_lengths_match_transformers(options, rng, tmp_path):
    reference = random_t5(tmp_path, **GATED, **UNTIED, eos_token_id=EOS)
    # The bias keeps the end token in the contest, and the vocabulary's other one out of it.
    bias = {EOS: 3.0, TURN_END: -100.0}
    theirs = {"sequence_bias": [[[token], value] for token, value in bias.items()], **options}
    prompts = [rng.integers(3, 256, length).tolist() for length in (3, 11, 40, 5, 7, 9)]
    expected = [
        continuation(reference, prompt, num_beams=4, max_new_tokens=12, **theirs)
        for prompt in prompts
    ]
    assert len({len(tokens) for tokens in expected}) > 1

    gguf = references.converted(tmp_path, tmp_path / "model.gguf")
    for backend in BACKENDS:
        with load_exact(gguf, backend) as model:
            answers = model.generate(prompts, beams=4, max_tokens=12, logit_bias=bias, **options)
        assert [answer.tokens for answer in answers] == expected


@pytest.mark.parametrize("family", ["T5", "UMT5"])
def test_encoder_alone_embeds_and_says_that_it_has_no_decoder(family, tmp_path):
    reference = references.random_model(f"{family}EncoderModel", tmp_path, **GEOMETRY)
    states = forward(reference, [*references.BYTE_IDS, EOS])
    gguf = references.converted(tmp_path, tmp_path / "model.gguf", add_eos=True)
    for source, backend in itertools.product((tmp_path, gguf), BACKENDS):
        with load(source, backend) as model:
            assert model.info.architecture == "t5encoder"
            assert_allclose(model.token_states([*references.BYTE_IDS, EOS]), states, atol=1e-3)
            with pytest.raises(UnsupportedJob, match=r"no decoder\. It can embed"):
                model.generate([5, 6])
    theirs = references.llama_cpp_embeddings(gguf, [references.BYTE_TEXT], "--pooling", "mean")
    assert references.cosines(states.mean(axis=0), theirs) > 0.9999


def test_untied_head_that_is_missing_is_not_replaced_by_the_embeddings(tmp_path):
    random_t5(tmp_path)
    edit_json(tmp_path / "config.json", **UNTIED)
    with pytest.raises(ModelFileError, match=r"lacks the tensor 'lm_head\.weight'"):
        load(tmp_path)
