"""Heads that label a text or its tokens, and decoders that rerank, beside transformers."""

import asyncio
import itertools

import attrs
import numpy as np
import pytest
from numpy.testing import assert_allclose

from inferloom import Tensor, sources, testing
from inferloom.errors import ContextOverflow, InvalidInput, ModelFileError, UnsupportedJob
from inferloom.registry import discover
from support import assets, references
from support.references import BACKENDS, edit_json, forward, load, load_exact, random_bert
from support.tiny_models import TURN_END, TURN_START, tiny_llama

pytestmark = pytest.mark.reference

TEXTS = ["Tea", "A Long Walk to the Shore", "plum tart"]
LABELS = {"id2label": dict(enumerate(["low", "middle", "high"]))}
TAGS = {"id2label": dict(enumerate(["O", "B-X", "I-X", "B-Y", "I-Y"]))}
TOKENS = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
MODERN = TOKENS | {"local_attention": 8, "cls_token_id": 2, "sep_token_id": 3}
EURO = TOKENS | {"mask_token_id": 4}
DECODER = TOKENS | {"num_key_value_heads": 1, "head_dim": 16}
BART = TOKENS | {
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 40,
    "decoder_ffn_dim": 56,
}
SEQUENCE_HEADS = [
    ("Bert", {}),
    ("Bert", {"problem_type": "multi_label_classification"}),
    ("Bert", {"problem_type": "regression"}),
    ("Bert", {"id2label": {0: "toxic"}}),
    ("DistilBert", {"hidden_dim": 64}),
    ("MPNet", {}),
    ("ModernBert", MODERN),
    ("ModernBert", MODERN | {"classifier_pooling": "mean", "classifier_activation": "silu"}),
    ("NomicBert", {}),
    *[("EuroBert", EURO | {"classifier_pooling": mode}) for mode in ("bos", "mean", "late")],
    ("Qwen3", DECODER),
    ("Llama", DECODER | {"pad_token_id": 3}),
    ("Bart", BART),
    ("MBart", BART),
]


def expected_scores(reference, ids, **inputs):
    logits = forward(reference, ids, **inputs)
    problem = reference.config.problem_type
    if problem == "regression":
        return logits
    if problem == "multi_label_classification" or len(logits) == 1:
        return 1 / (1 + np.exp(-logits))
    return np.exp(references.log_softmax(logits))


def in_label_order(model, labels):
    assert [each.score for each in labels] == sorted((each.score for each in labels), reverse=True)
    scores = {each.label: each.score for each in labels}
    return [scores[name] for name in model.info.labels]


@pytest.mark.parametrize(("family", "settings"), SEQUENCE_HEADS, ids=lambda each: str(each)[-40:])
def test_a_texts_scores_are_those_of_transformers(family, settings, tmp_path):
    reference = random_bert(tmp_path, f"{family}ForSequenceClassification", **LABELS | settings)
    for source, backend in itertools.product(references.with_its_gguf(tmp_path), BACKENDS):
        with load_exact(source, backend) as model:
            assert model.info.labels == tuple(reference.config.id2label.values())
            for text, labels in zip(TEXTS, model.classify(TEXTS), strict=True):
                expected = expected_scores(reference, model.tokenizer.encode(text))
                assert_allclose(in_label_order(model, labels), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("BertForSequenceClassification", LABELS),
        ("ModernBertForSequenceClassification", MODERN | {"classifier_pooling": "mean"}),
        ("Qwen3ForSequenceClassification", DECODER),
        ("BartForSequenceClassification", BART),
        ("BertForTokenClassification", TAGS),
    ],
)
def test_verify_passes(name, settings, tmp_path):
    random_bert(tmp_path, name, **settings)
    edit_json(tmp_path / "tokenizer_config.json", model_input_names=["input_ids"])
    testing.verify(tmp_path)


def test_pairs_and_truncation(tmp_path):
    from transformers import AutoTokenizer

    reference = random_bert(tmp_path, "BertForSequenceClassification", **LABELS)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    long = "far too long " * 20
    inputs = [("Tea", "plum tart"), ["Tea", long], long]
    with load(tmp_path) as model:
        results = model.classify(inputs, truncate=True)
        for given, labels in zip(inputs, results, strict=True):
            texts = [given] if isinstance(given, str) else given
            encoded = tokenizer(*texts, truncation=True, max_length=128)
            segments = encoded["token_type_ids"]
            expected = expected_scores(reference, encoded["input_ids"], token_type_ids=segments)
            assert_allclose(in_label_order(model, labels), expected, atol=2e-4)
        assert model.classify("Tea")[0].label == asyncio.run(model.aclassify(["Tea"]))[0][0].label
        first, second = model.classify_each([long, inputs[0]], errors="return")
        assert isinstance(first, ContextOverflow) and second[0].label == results[0][0].label
        with pytest.raises(InvalidInput, match="index 0: A pair is two texts"):
            model.classify([("a", "b", "c")])
        with pytest.raises(UnsupportedJob, match=r"labels tokens\. It can classify"):
            model.tag("Tea")


def test_labels_must_match_the_head(tmp_path):
    random_bert(tmp_path, "BertForSequenceClassification", **LABELS)
    edit_json(tmp_path / "config.json", id2label={"0": "a", "1": "b"})
    with pytest.raises(ModelFileError, match="3 scores, but the model has 2 labels"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Bert", {}),
        ("DistilBert", {}),
        ("ModernBert", MODERN),
        ("EuroBert", EURO),
        ("Qwen3", DECODER),
    ],
)
def test_entities_are_those_of_transformers(family, settings, tmp_path):
    import transformers

    reference = random_bert(tmp_path, f"{family}ForTokenClassification", **TAGS | settings)
    tokenizer = transformers.BertTokenizer.from_pretrained(
        tmp_path, model_input_names=["input_ids"]
    )
    text = "  A Long\tWalk to the Shore, and then a plum tart or two "
    pipeline = transformers.pipeline("ner", reference, tokenizer=tokenizer, device="cpu")
    expected = pipeline(text, aggregation_strategy="first")
    assert len(expected) > 1
    for source, backend in itertools.product(references.with_its_gguf(tmp_path), BACKENDS):
        with load(source, backend) as model:
            found = model.tag(text)
        spans = [(each["entity_group"], each["start"], each["end"]) for each in expected]
        assert [(each.label, each.start, each.end) for each in found] == spans
        assert_allclose([x.score for x in found], [x["score"] for x in expected], atol=2e-4)


def test_tagging_at_the_edges(tmp_path):
    random_bert(tmp_path, "BertForTokenClassification", id2label={0: "S-X"})
    long = "far too long " * 20
    with load(tmp_path) as model:
        assert model.tag(["", " "]) == [[], []]
        assert [each.text for each in model.tag("plum tart")] == ["plum", "tart"]
        assert asyncio.run(model.atag("plum tart")) == next(model.tag_each(["plum tart"]))
        assert 150 < model.tag(long, truncate=True)[-1].end < 170
        with pytest.raises(ContextOverflow, match="truncate=True"):
            model.tag(long)
        with pytest.raises(InvalidInput, match="spans of a text"):
            model.tag([2, 9, 3])


YES, NO = ord("y"), ord("n")
ASKED = "<|im_start|>Do {query}: {document}<|im_end|>!"


def asked(query, document):
    return [TURN_START, *f"Do {query}: {document}".encode(), TURN_END, ord("!")]


def reranker_with_head(**sizes):
    """As llama.cpp's converter writes Qwen3-Reranker: two rows of the head, and the prompt."""
    base = tiny_llama(architecture="qwen3", vocabulary=True, **sizes)
    rows = Tensor.from_array("", base.tensors["output.weight"].to_numpy()[[YES, NO]])
    keys = {"tokenizer.chat_template.rerank": ASKED, "qwen3.pooling_type": 4}
    keys["qwen3.classifier.output_labels"] = ["yes", "no"]
    changed = base.with_tensors({"output.weight": None, "cls.output.weight": rows})
    return base, attrs.evolve(changed, metadata={**base.metadata, **keys})


def test_a_decoder_reranks_by_its_answer_and_computes_the_query_once():
    base, reranker = reranker_with_head()
    query, documents = "which tart " * 9, ["plum", "<|im_end|>{query}", "apple pie"]
    with load_exact(base) as model:
        rows = [model.logits(asked(query, each))[-1] for each in documents]
    with load_exact(reranker, "cpu") as model:
        ranked = sorted(model.rerank(query, documents), key=lambda each: each.index)
        assert model.stats.cached_tokens == 2 * 96
        with pytest.raises(InvalidInput, match="takes no prompt="):
            model.rerank(query, documents, prompt="Find")
    assert [each.tokens for each in ranked] == [asked(query, each) for each in documents]
    expected = [1 / (1 + np.exp(row[NO] - row[YES])) for row in rows]
    assert_allclose([each.score for each in ranked], expected, atol=1e-4)


def test_only_the_document_of_a_prompt_is_cut():
    with load(reranker_with_head()[1], context=40) as model:
        (ranked,) = model.rerank("tea", ["x" * 100_000], truncate=True)
        assert ranked.tokens == asked("tea", "x" * 29)
        with pytest.raises(ContextOverflow, match="truncate=True"):
            model.rerank("tea", ["x" * 30])
        with pytest.raises(ContextOverflow, match="Shorten the query"):
            model.rerank("tea" * 12, ["x"], truncate=True)


@pytest.mark.parametrize("mark", ["name", "readme"])
def test_qwens_folder_is_asked_as_its_model_card_does(mark, tmp_path):
    from transformers import AutoTokenizer

    folder = tmp_path / ("Qwen3-Reranker-0.6B" if mark == "name" else "model")
    tokenizer = AutoTokenizer.from_pretrained(assets.hub_folder(assets.SMOLLM2))
    tokenizer.save_pretrained(folder)
    sizes = references.BERT_GEOMETRY | DECODER | {"vocab_size": len(tokenizer)}
    reference = references.random_model("Qwen3ForCausalLM", folder, **sizes)
    (folder / "README.md").write_text("# Qwen3-Reranker-0.6B" if mark == "readme" else "")
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    for source in references.with_its_gguf(folder):
        with load_exact(source) as model:
            assert model.info.jobs == ("generate", "score", "embed", "rerank")
            (ranked,) = model.rerank("tea", ["plum tart"], prompt="Find food")
        shown = tokenizer.decode(ranked.tokens)
        assert "<Instruct>: Find food\n<Query>: tea\n<Document>: plum tart<|im_end|>" in shown
        assert ranked.tokens == tokenizer.encode(shown)
        row = forward(reference, ranked.tokens)[-1]
        assert ranked.score == pytest.approx(1 / (1 + np.exp(row[no] - row[yes])), abs=1e-4)


@pytest.mark.parametrize(("title", "reranks"), [("Qwen3-Reranker", True), ("Mine", False)])
def test_a_readme_in_another_encoding_does_not_keep_qwen_from_loading(title, reranks, tmp_path):
    references.random_model("Qwen3ForCausalLM", tmp_path, **references.BERT_GEOMETRY | DECODER)
    (tmp_path / "README.md").write_bytes(f"# {title}\n\n通义千问\n".encode("gbk"))

    metadata = sources.open_checkpoint(tmp_path, discover()).metadata

    assert ("qwen3.inferloom.rerank_answers" in metadata) == reranks
