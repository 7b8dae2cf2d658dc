"""Tiny random encoders and their sentence-transformers folders, beside the references."""

import itertools
import json

import pytest
from numpy.testing import assert_allclose

from inferloom.errors import ContextOverflow, UnsupportedJob, UnsupportedModel
from support import references
from support.references import (
    BACKENDS,
    BERT_GEOMETRY,
    BYTE_IDS,
    edit_json,
    forward,
    load,
    random_bert,
    with_its_gguf,
)
from support.tiny_models import BOS, EOS, tiny_bert

pytestmark = pytest.mark.reference

IDS = [BOS, *BYTE_IDS, EOS]
TEXTS = ["Tea", "A Long Walk to the Shore", "plum tart"]


def sentence_folder(folder, *modules, pooling={"pooling_mode_mean_tokens": True}, **transformer):
    """Save a folder in the layout of sentence-transformers 2, which most published models have."""
    random_bert(folder)
    entries = [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{kind}" if index else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, kind in enumerate(["Transformer", "Pooling", *modules])
    ]
    (folder / "modules.json").write_text(json.dumps(entries))
    (folder / "1_Pooling").mkdir()
    edit_json(folder / "1_Pooling" / "config.json", word_embedding_dimension=48, **pooling)
    edit_json(folder / "sentence_bert_config.json", **transformer)


@pytest.mark.parametrize(
    ("class_name", "settings"),
    [
        ("BertModel", {}),
        ("BertModel", {"hidden_act": "relu", "layer_norm_eps": 0.01}),
        ("BertModel", {"hidden_act": "gelu_new", "is_decoder": True}),
        ("BertForPreTraining", {}),
        ("XLMRobertaModel", {"type_vocab_size": 1}),
        ("RobertaForMaskedLM", {"type_vocab_size": 1, "pad_token_id": 3}),
    ],
    ids=str,
)
def test_folder_and_its_gguf_give_the_states_of_transformers(class_name, settings, tmp_path):
    reference = references.random_model(class_name, tmp_path, **BERT_GEOMETRY | settings)
    expected = forward(reference.base_model, IDS)
    gguf = references.converted(tmp_path, tmp_path / "model.gguf", add_bos=True, add_eos=True)
    for source, backend in itertools.product((tmp_path, gguf), BACKENDS):
        with load(source, backend) as model:
            assert_allclose(model.token_states(IDS), expected, atol=1e-4)
    if "hidden_act" not in settings:
        theirs = references.llama_cpp_embeddings(gguf, [references.BYTE_TEXT], "--pooling", "mean")
        assert references.cosines(expected.mean(axis=0), theirs) > 0.9999


def test_tensorflows_names_for_the_norms_are_understood(tmp_path):
    from safetensors.numpy import load_file, save_file

    expected = forward(random_bert(tmp_path), IDS)
    path = tmp_path / "model.safetensors"
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): array.copy()
        for name, array in load_file(path).items()
    }
    save_file(old, path)
    with load(tmp_path) as model:
        assert_allclose(model.token_states(IDS), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("modules", "settings"),
    [
        ([], {}),
        (["Normalize"], {"pooling": {"pooling_mode_cls_token": True}}),
        ([], {"pooling": {"pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": False}}),
        ([], {"pooling": {"pooling_mode": "lasttoken"}}),
        ([], {"pooling": {"pooling_mode": "weightedmean"}}),
        (
            [],
            {
                "pooling": {
                    "pooling_mode_mean_sqrt_len_tokens": True,
                    "pooling_mode_cls_token": True,
                }
            },
        ),
        (["Normalize"], {"pooling": {"pooling_mode": ["lasttoken", "max", "mean"]}}),
        ([], {"max_seq_length": 12}),
        ([], {"do_lower_case": True}),
    ],
    ids=str,
)
def test_folder_settings_act_as_in_sentence_transformers(modules, settings, tmp_path):
    from sentence_transformers import SentenceTransformer

    old, new = tmp_path / "old", tmp_path / "new"
    sentence_folder(old, *modules, **settings)
    reference = SentenceTransformer(str(old), device="cpu")
    reference.save(str(new), create_model_card=False)
    expected = reference.encode(TEXTS)
    for source in (*with_its_gguf(old), new):
        with load(source) as model:
            assert model.info.context == reference.max_seq_length
            assert_allclose(model.embed(TEXTS, truncate=True), expected, atol=1e-4)


def test_context_may_exceed_the_folders_length_but_not_the_learned_positions(tmp_path):
    sentence_folder(tmp_path, max_seq_length=12)
    with load(tmp_path, context=128) as model:
        assert model.token_states(IDS).shape == (len(IDS), 48)
    with pytest.raises(ContextOverflow, match="128 positions"):
        load(tmp_path, context=129)


@pytest.mark.parametrize(
    ("modules", "file", "changes", "named"),
    [
        (["LSTM", "Normalize"], "config.json", {}, "LSTM"),
        ([], "1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ([], "config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ([], "config.json", {"hidden_act": "mish"}, "hidden_act"),
        ([], "sentence_bert_config.json", {"query_length": 8}, "query_length"),
        ([], "config_sentence_transformers.json", {"default_prompt_name": "a"}, "default_prompt"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(modules, file, changes, named, tmp_path):
    sentence_folder(tmp_path, *modules)
    edit_json(tmp_path / file, **changes)
    with pytest.raises(UnsupportedModel, match=named):
        load(tmp_path)


@pytest.mark.parametrize("activation", ["linear.Identity", "activation.Sigmoid"])
def test_cross_encoder_gives_the_scores_of_sentence_transformers(activation, tmp_path):
    from sentence_transformers import CrossEncoder

    old, new = tmp_path / "old", tmp_path / "new"
    named = {"sbert_ce_default_activation_function": f"torch.nn.modules.{activation}"}
    random_bert(old, "BertForSequenceClassification", num_labels=1, **named)
    reference = CrossEncoder(str(old), device="cpu")
    reference.save(str(new), create_model_card=False)
    documents = [*TEXTS, "far too long " * 20]
    expected = reference.predict([("Which tart", document) for document in documents])

    for source, backend in itertools.product([*with_its_gguf(old), new], BACKENDS):
        with load(source, backend) as model:
            ranked = model.rerank("Which tart", documents, truncate=True)
            with pytest.raises(UnsupportedJob, match="It can rerank"):
                model.embed("tea")
        assert [entry.index for entry in ranked] == (-expected).argsort().tolist()
        assert_allclose([entry.score for entry in ranked], sorted(expected)[::-1], atol=1e-4)


def test_roberta_cross_encoder_has_one_segment_and_its_own_head(tmp_path):
    settings = BERT_GEOMETRY | {"num_labels": 1, "type_vocab_size": 1}
    reference = references.random_model("XLMRobertaForSequenceClassification", tmp_path, **settings)
    gguf = references.converted(tmp_path, tmp_path / "model.gguf", add_bos=True, add_eos=True)
    with load(gguf) as model:
        ids, _ = model.tokenizer.encode_pair(list(b"tea"), list(b"plum tart"))
        (ranked,) = model.rerank("tea", ["plum tart"])
    assert_allclose(ranked.score, forward(reference, ids), atol=1e-4)


def test_reranker_that_lost_its_pooler_in_conversion_is_refused():
    damaged = tiny_bert(reranker=True).with_tensors({"cls.weight": None, "cls.bias": None})
    with pytest.raises(UnsupportedModel, match="pooler was dropped"):
        load(damaged)
