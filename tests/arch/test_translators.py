"""The BART family and T5Gemma, tiny and random, with their makers' generation settings."""

import io
import itertools
import json

import attrs
import pytest
from numpy.testing import assert_allclose

from inferloom import Vocabulary, load_tokenizer, sources, testing
from inferloom.errors import ContextOverflow, InvalidInput, UnsupportedModel
from inferloom.registry import discover
from support import references
from support.references import BACKENDS, BYTE_IDS, edit_json, forward, load, load_exact
from support.tiny_models import BOS, BYTE_VOCABULARY_SIZE, EOS, PAD, byte_vocabulary, tiny_llama

pytestmark = pytest.mark.reference

SOURCE = [*BYTE_IDS, EOS]
TOKENS = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
BART = TOKENS | {
    "vocab_size": BYTE_VOCABULARY_SIZE,
    "d_model": 48,
    "encoder_layers": 2,
    "decoder_layers": 3,
    "encoder_attention_heads": 3,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 40,
    "decoder_ffn_dim": 56,
    "max_position_embeddings": 100,
    "decoder_start_token_id": EOS,
}
STACK = references.BERT_GEOMETRY | TOKENS | {"num_key_value_heads": 1, "head_dim": 16}
STACK |= {"sliding_window": 9, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 20}
FAMILIES = {
    "BartForConditionalGeneration": BART,
    "MBartForConditionalGeneration": BART | {"scale_embedding": True},
    "MarianMTModel": BART | {"scale_embedding": True, "activation_function": "swish"},
    # transformers counts these positions from the padding token's id, which is 1 in every release.
    "M2M100ForConditionalGeneration": BART | {"pad_token_id": 1},
    "T5GemmaForConditionalGeneration": {
        "vocab_size": BYTE_VOCABULARY_SIZE,
        "encoder": STACK | {"hidden_size": 36, "num_hidden_layers": 3},
        "decoder": STACK | {"max_position_embeddings": 60, "final_logit_softcapping": 3.0},
    },
}


def saved(name, folder, **changes):
    """Return the model as it is read back, which makes its fixed positions anew."""
    import torch

    model = references.random_model(name, folder, **FAMILIES[name] | changes)
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_(generator=torch.Generator().manual_seed(0))
        model.save_pretrained(folder)
    model = references.pretrained(name, folder)
    model.set_attn_implementation("eager")  # the other leaves out Gemma's cap
    return model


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


def generated(reference, ids, **options):
    import torch

    done = reference.generate(
        torch.tensor([ids]), return_dict_in_generate=True, output_scores=True, **options
    )
    score = done.sequences_scores[0].item() if "sequences_scores" in done else None
    return done.sequences[0].tolist(), score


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


TEXTS = ["The tide turns at noon.", "  two  spaces, and Ünknown 鰻 ", "ﬁne"]


def sentencepiece_model(lines, size, kind="unigram"):
    import sentencepiece

    stream = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=stream,
        vocab_size=size,
        model_type=kind,
        minloglevel=2,
    )
    return stream.getvalue()


def corpus():
    import pydoc_data.topics

    return "".join(pydoc_data.topics.topics.values()).splitlines()[:1500]


@pytest.fixture(scope="module")
def marian(tmp_path_factory):
    import sentencepiece
    from transformers import MarianTokenizer

    folder, pieces = tmp_path_factory.mktemp("marian"), ["</s>", "<unk>", ">>fra<<", ">>deu<<"]
    for side, lines in (("source", corpus()), ("target", map(str.upper, corpus()))):
        (folder / f"{side}.spm").write_bytes(model := sentencepiece_model(lines, 200))
        processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        pieces += map(processor.id_to_piece, range(3, 190))
    ids = {piece: token for token, piece in enumerate(dict.fromkeys([*pieces, "<pad>"]))}
    (folder / "vocab.json").write_text(json.dumps(ids))
    tokenizer = MarianTokenizer(
        *(str(folder / n) for n in ("source.spm", "target.spm", "vocab.json"))
    )
    tokenizer.save_pretrained(folder)
    pad = ids["<pad>"]
    tokens = {"pad_token_id": pad, "decoder_start_token_id": pad, "eos_token_id": 0}
    saved("MarianMTModel", folder, vocab_size=len(ids), forced_eos_token_id=None, **tokens)
    return folder, tokenizer


@pytest.mark.filterwarnings("ignore:Recommended")
def test_marians_tokenizer(marian):
    folder, reference = marian
    for source in references.with_its_gguf(folder):
        with load(source) as model:
            tokenizer = model.tokenizer
            for text in (*TEXTS, ">>fra<< Good day"):
                assert tokenizer.encode(text) == reference.encode(text)
            target = reference(text_target="THE VALUE")["input_ids"]
            assert [*tokenizer.encode_target("THE VALUE"), 0] == target
            assert tokenizer.decode(target) == "THE VALUE"
            request = model.prepare("Good day", target_language="deu")
            assert request.tokens == reference.encode(">>deu<< Good day")
            with pytest.raises(InvalidInput, match=r"no language 'de'.*fra, deu"):
                model.prepare("Good day", target_language="de")
            with pytest.raises(InvalidInput, match="not token ids"):
                model.prepare([5, 0], target_language="deu")


@pytest.mark.parametrize(
    ("tokenizer_class", "name", "source", "target"),
    [
        ("MBartTokenizer", "MBartForConditionalGeneration", "de_DE", "ro_RO"),
        ("MBart50Tokenizer", "MBartForConditionalGeneration", "de_DE", "ro_RO"),
        ("NllbTokenizer", "M2M100ForConditionalGeneration", "deu_Latn", "ron_Latn"),
    ],
)
def test_languages_are_told_as_transformers_tells_them(
    tokenizer_class, name, source, target, tmp_path
):
    import transformers

    kind = "bpe" if "Nllb" in tokenizer_class else "unigram"
    (tmp_path / "sentencepiece.bpe.model").write_bytes(sentencepiece_model(corpus(), 300, kind))
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=tokenizer_class)
    with pytest.raises(UnsupportedModel, match=r"no tokenizer\.json"):
        load_tokenizer(tmp_path)
    tokenizer = getattr(transformers, tokenizer_class).from_pretrained(tmp_path)
    if kind == "bpe":
        tokenizer.add_tokens(["eng_Latn", source, target], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokens = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 2}
    reference = saved(name, tmp_path, vocab_size=len(tokenizer), **tokens)
    usual = [tokenizer.encode(text) for text in TEXTS]
    tokenizer.src_lang = source
    ids, starts = tokenizer.encode(TEXTS[0]), tokenizer_class == "MBartTokenizer"
    told = {
        "decoder_start_token_id"
        if starts
        else "forced_bos_token_id": tokenizer.convert_tokens_to_ids(target)
    }
    expected, _ = generated(reference, ids, max_length=8, forced_eos_token_id=None, **told)
    expected = expected[1 if starts else 2 :]

    with load_exact(tmp_path) as model:
        assert [model.tokenizer.encode(text) for text in TEXTS] == usual
        request = model.prepare(TEXTS[0], source_language=source, target_language=target)
        assert request.tokens == ids
        assert model.generate(request, max_tokens=len(expected)).tokens == expected
        with pytest.raises(InvalidInput, match="prompt is fixed"):
            model.generate(request, target_language=source)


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
