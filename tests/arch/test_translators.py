"""The BART family and T5Gemma, tiny and random, with their makers' generation settings."""

import itertools

import attrs
import pytest
from numpy.testing import assert_allclose

from inferloom import Vocabulary, sources, testing
from inferloom.errors import ContextOverflow, InvalidInput, UnsupportedModel
from inferloom.registry import discover
from support import references
from support.references import BACKENDS, BYTE_IDS, edit_json, forward, load, load_exact
from support.tiny_models import BOS, EOS, byte_vocabulary, tiny_llama
from support.translators import FAMILIES, generated, saved

pytestmark = pytest.mark.reference

SOURCE = [*BYTE_IDS, EOS]


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_are_those_of_transformers(name, tmp_path):
    target = [EOS, *BYTE_IDS[:40]]
    expected = forward(saved(name, tmp_path), SOURCE, decoder_input_ids=target)
    gguf = references.converted(tmp_path, tmp_path / "model.gguf")
    for source, backend in itertools.product((tmp_path, gguf), BACKENDS):
        with load_exact(source, backend) as model:
            assert_allclose(model.logits(target, source=SOURCE), expected, atol=1e-3)


@pytest.mark.parametrize(
    "name", ["BartForConditionalGeneration", "T5GemmaForConditionalGeneration"]
)
def test_verify_passes(name, tmp_path):
    saved(name, tmp_path)
    testing.verify(tmp_path)


def test_each_stack_has_its_own_context(tmp_path):
    saved("T5GemmaForConditionalGeneration", tmp_path)
    with load(tmp_path) as model:
        assert (model.info.context, model.info.decoder_context) == (128, 60)
        assert len(model.generate(SOURCE, decoder_prompt=[5, 6]).tokens) == 58
        with pytest.raises(ContextOverflow, match="max_tokens to 60 or less"):
            model.generate(SOURCE, max_tokens=61)
        with pytest.raises(ContextOverflow, match="context of 128"):
            model.generate([5] * 129)


@pytest.mark.parametrize("eagerness", [0, 4, 6])
@pytest.mark.parametrize(
    "settings",
    [
        {"max_length": 12, "no_repeat_ngram_size": 2, "min_length": 7},
        {"max_new_tokens": 9, "min_new_tokens": 4, "forced_bos_token_id": BOS},
        {"max_length": 14, "num_beams": 3, "no_repeat_ngram_size": 3, "forced_bos_token_id": BOS}
        | {"min_length": 6, "length_penalty": 2.0, "early_stopping": True},
        {"max_length": 9, "num_beams": 4, "forced_eos_token_id": None, "min_length": 4},
        {"max_length": 9, "num_beams": 2, "renormalize_logits": True, "bad_words_ids": "likeliest"},
    ],
    ids=str,
)
def test_the_makers_settings_give_transformers_answer(settings, eagerness, tmp_path):
    reference = saved("BartForConditionalGeneration", tmp_path)
    reference.final_logits_bias[0, EOS] = eagerness
    reference.save_pretrained(tmp_path)
    if "bad_words_ids" in settings:
        likeliest = forward(reference, SOURCE, decoder_input_ids=[EOS])[0, :256].argmax()
        settings = settings | {"bad_words_ids": [[int(likeliest)]]}
    edit_json(tmp_path / "generation_config.json", **{"forced_eos_token_id": EOS} | settings)
    tokens, score = generated(
        references.pretrained("BartForConditionalGeneration", tmp_path), SOURCE
    )
    tokens = tokens[1 + ("forced_bos_token_id" in settings) :]

    view = sources.open_checkpoint(tmp_path, discover())
    vocabulary = Vocabulary(source="bytes", metadata=byte_vocabulary())
    with load_exact(attrs.evolve(view, vocabulary=vocabulary)) as model:
        done = model.generate(SOURCE)
    assert done.tokens == (tokens[:-1] if tokens[-1] == EOS else tokens)
    assert done.score == (score and pytest.approx(score, rel=1e-3))


def test_a_callers_options_win_over_the_makers(tmp_path):
    references.save_letter_vocabulary(tmp_path)
    saved("BartForConditionalGeneration", tmp_path)
    (tmp_path / "generation_config.json").unlink()
    edit_json(tmp_path / "config.json", num_beams=3, max_length=500, length_penalty=2.0)
    for source in references.with_its_gguf(tmp_path):
        with load(source) as model:
            assert (model.defaults["beams"], model.defaults["length_penalty"]) == (3, 2.0)
            assert len(model.generate("tea", ignore_eos=True).tokens) == 100
            assert model.generate("tea", max_tokens=2).score is not None
            assert model.generate("tea", max_tokens=2, temperature=0.7).score is None


def test_an_answer_follows_its_decoder_prompt(tmp_path):
    import torch

    reference = saved("MBartForConditionalGeneration", tmp_path)
    start = torch.tensor([[EOS, 70, 71]])
    options = {"max_new_tokens": 6, "num_beams": 2, "no_repeat_ngram_size": 1}
    tokens, _ = generated(
        reference, SOURCE, decoder_input_ids=start, forced_eos_token_id=None, **options
    )
    with load_exact(tmp_path) as model:
        options = {"max_tokens": 6, "beams": 2, "no_repeat_ngram_size": 1}
        assert model.generate(SOURCE, decoder_prompt=[70, 71], **options).tokens == tokens[3:]
    with load(tiny_llama()) as model, pytest.raises(InvalidInput, match="for encoder-decoders"):
        model.generate([1], decoder_prompt=[2])


def test_untied_embeddings_are_refused_unless_they_are_copies(tmp_path):
    model = saved("BartForConditionalGeneration", tmp_path, tie_word_embeddings=False)
    with pytest.raises(UnsupportedModel, match=r"tie_word_embeddings.*embed_tokens.weight differ"):
        load(tmp_path)

    for stack in (model.model.encoder, model.model.decoder):
        stack.embed_tokens.weight.data = model.model.shared.weight.data.clone()
    model.save_pretrained(tmp_path)
    expected = forward(model, SOURCE, decoder_input_ids=[EOS, 5])
    with load_exact(tmp_path) as ours:
        assert_allclose(ours.logits([EOS, 5], source=SOURCE), expected, atol=1e-3)
