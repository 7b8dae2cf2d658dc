"""Stored keys keep their meaning, and no setting, however wrong, causes a crash."""

import contextlib
from functools import partial

import attrs
import numpy as np
import pytest

from inferloom import Checkpoint, InferloomError, Tensor
from inferloom.errors import ModelFileError
from inferloom.registry import discover
from inferloom.sources import build_graph
from support.references import load
from support.tiny_models import tiny_bert, tiny_llama, tiny_t5

IDS = list(range(1, 90))
WRONG_VALUES = [None, True, 0, -1, 3, 2**62, 0.5, float("nan"), "x", [], [1, "x"], {}, {"type": []}]
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}


def behaviour(checkpoint):
    with load(checkpoint) as model:
        info = model.info
        numbers = []
        if "rerank" in info.jobs:
            numbers.append([model.rerank("tea", ["plum"])[0].score])
        if "embed" in info.jobs:
            numbers.append(model.embed(IDS))
        if info.is_encoder_decoder:
            numbers.append(model.logits([0], source=IDS)[0])
        return info.jobs, info.context, np.concatenate(numbers).tolist()


@pytest.mark.parametrize(
    ("make", "beside", "key", "usual", "other"),
    [
        (tiny_bert, {}, "activation", "gelu_erf", "relu"),
        (tiny_t5, {}, "activation", "gelu_tanh", "silu"),
        (tiny_llama, {}, "has_head", True, False),
        (tiny_bert, {}, "max_length", 256, 100),
        (tiny_bert, {}, "normalize", True, False),
        (tiny_bert, {}, "pooling", "mean", "max"),
        (tiny_t5, {}, "relative_max_distance", 128, 20),
        (tiny_t5, {}, "scale_decoder_outputs", False, True),
        (partial(tiny_t5, tied=True), {}, "scale_decoder_outputs", True, False),
        (partial(tiny_bert, reranker=True), {}, "score_activation", "identity", "sigmoid"),
        (tiny_llama, {"attention.sliding_window": 4}, "window_layers", [0, 1], [1]),
    ],
)
def test_our_own_key_is_read_and_has_its_documented_default(make, beside, key, usual, other):
    absent, stated, changed = (
        behaviour(make(vocabulary=True, settings={**beside, f"inferloom.{key}": value}))
        for value in (None, usual, other)
    )
    assert absent == stated != changed


class Asked(dict):
    """Metadata that remembers which keys were looked for."""

    def __init__(self, values):
        super().__init__(values)
        self.keys_asked = set()

    def get(self, key, default=None):
        self.keys_asked.add(key)
        return super().get(key, default)


def refusals_of_wrong_values(checkpoint, read):
    """Put each wrong value under each key that is read. Any error but ours propagates."""
    metadata = Asked(checkpoint.metadata)
    read(attrs.evolve(checkpoint, metadata=metadata))
    refusals = 0
    for key in sorted(metadata.keys_asked | set(metadata)):
        for value in WRONG_VALUES:
            refusals += 1
            with contextlib.suppress(InferloomError):
                read(attrs.evolve(checkpoint, metadata={**metadata, key: value}))
                refusals -= 1
    return refusals


@pytest.mark.parametrize(
    "checkpoint",
    [
        tiny_llama(layers=1, settings=YARN),
        tiny_llama(layers=1, kv_heads=4, architecture="minicpm"),
        tiny_t5(layers=1, decoder_layers=1),
        tiny_bert(layers=1, reranker=True),
        tiny_bert(layers=1, jina="code"),
    ],
    ids=lambda checkpoint: checkpoint.architecture,
)
def test_wrong_value_in_a_gguf_is_a_clear_error(checkpoint):
    assert refusals_of_wrong_values(checkpoint, partial(build_graph, registry=discover())) > 50


COMMON = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "tie_word_embeddings": True,
}


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("llama", {"model_type": "mistral", "rope_scaling": {"type": "llama3", "factor": 2}}),
        ("qwen2", {"model_type": "qwen2", "use_sliding_window": True}),
        ("minicpm", {"scale_emb": 1, "scale_depth": 1, "dim_model_base": 1}),
        ("phi3", {}),
        ("gemma3", {"layer_types": ["sliding_attention", "full_attention"]}),
        ("t5", {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 2}),
        ("bert", {"model_type": "roberta", "architectures": ["RobertaForSequenceClassification"]}),
        ("jina-bert-v2", {}),
    ],
)
def test_wrong_value_in_a_config_json_is_a_clear_error(architecture, config):
    checkpoint = Checkpoint(source="folder", metadata=COMMON | config, tensors={})
    translate = discover().architectures[architecture].from_huggingface
    assert refusals_of_wrong_values(checkpoint, translate) > 50


@pytest.mark.parametrize(
    ("make", "name", "values"),
    [
        (tiny_llama, "rope_freqs.weight", np.ones(5)),
        (tiny_llama, "rope_freqs.weight", np.zeros(8)),
        (tiny_t5, "enc.blk.0.attn_rel_b.weight", np.ones((2, 3))),
        (tiny_t5, "enc.blk.0.attn_rel_b.weight", np.ones(32)),
    ],
)
def test_table_that_cannot_be_right_is_named(make, name, values):
    with pytest.raises(ModelFileError, match=name):
        load(make().with_tensors({name: Tensor.from_array(name, values)}))
