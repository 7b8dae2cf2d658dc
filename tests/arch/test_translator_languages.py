"""Marian's tokenizer, and how mBART and NLLB are told their languages."""

import io
import json

import pytest

from inferloom import load_tokenizer
from inferloom.errors import InvalidInput, UnsupportedModel
from support import references
from support.references import edit_json, load, load_exact
from support.translators import generated, saved

pytestmark = pytest.mark.reference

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
