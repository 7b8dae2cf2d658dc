"""jina-embeddings-v3 (Sturua et al., 2024): XLM-RoBERTa with rope, and a LoRA for each task."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import attrs

from inferloom import Checkpoint, Tensor
from inferloom.errors import ModelFileError
from inferloom_layers import (
    encoder,
    self_attention,
    translate_activation,
    translate_encoder,
    translate_rope,
)

NAME = "jina-bert-v3"

_LAYER_NAMES = {
    "mixer.Wqkv": "attn_qkv",
    "mixer.out_proj": "attn_output",
    "norm1": "attn_output_norm",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "norm2": "layer_output_norm",
}
_PARAMETRIZED = re.compile(r"\.parametrizations\.weight\.(?:original|0\.lora_([AB]))$")
_UNUSED_POSITIONS = 2

build = partial(encoder, mixer=partial(self_attention, rope="halves"), position_table=False)


def recognizes(config: Mapping[str, Any]) -> bool:
    is_rotary = config.get("position_embedding_type") == "rotary"
    return config.get("model_type") == "xlm-roberta" and is_rotary


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    c = c.with_defaults({"rope_theta": c.positive("rotary_emb_base", 20_000.0)})
    rope, rope_tensors = translate_rope(
        c, c.integer("hidden_size") // c.integer("num_attention_heads")
    )
    length = c.integer("max_position_embeddings", minimum=_UNUSED_POSITIONS + 1)
    settings = {
        **rope,
        **translate_activation(c, "hidden_act", "gelu"),
        "context_length": length - _UNUSED_POSITIONS,
    }

    def translate(factor: str | None) -> Checkpoint:
        """The base weights, or under their names one factor of every task's LoRA."""
        tensors = {
            _PARAMETRIZED.sub(".weight", name): tensor
            for name, tensor in checkpoint.tensors.items()
            if ((found := _PARAMETRIZED.search(name)) and found[1]) == factor
        }
        return translate_encoder(
            attrs.evolve(checkpoint, tensors=tensors),
            NAME,
            defaults={"layer_norm_eps": 1e-5, "type_vocab_size": 1},
            settings=settings,
            names={"emb_ln": "token_embd_norm"},
            layer_names=_LAYER_NAMES,
            own_modules=("custom_st.Transformer",),
        )

    view = translate(None).with_tensors(rope_tensors)
    return attrs.evolve(view, adapters=_task_adapters(checkpoint, translate))


def _task_adapters(
    checkpoint: Checkpoint, translate: Callable[[str], Checkpoint]
) -> dict[str, Checkpoint]:
    """As llama.cpp's converter writes them. A tensor has all tasks along its first axis."""
    c = checkpoint.config
    tasks, stacks = c.texts("lora_adaptations"), {}
    for factor in "AB":
        for name, stack in translate(factor).tensors.items():
            if len(stack.shape) == 3 and stack.shape[0] == len(tasks):
                stacks[name, factor] = stack
            elif not name.startswith("dense_"):
                raise ModelFileError(f"{c.source} lacks a LoRA of {name} for each of its tasks.")
    return {
        task: Checkpoint(
            source=f"the task {task!r} of {checkpoint.source}",
            metadata={
                "general.type": "adapter",
                "general.architecture": NAME,
                "adapter.type": "lora",
                "adapter.lora.alpha": c.number("lora_alpha", 1.0),
                "adapter.lora.task_name": task,
                "adapter.lora.prompt_prefix": c.section("task_instructions").text(task, ""),
            },
            tensors={},
        ).with_tensors(dict(_factor(*key, stack.expert(index)) for key, stack in stacks.items()))
        for index, task in enumerate(tasks)
    }


def _factor(name: str, factor: str, matrix: Tensor) -> tuple[str, Tensor]:
    """A table's change is A times B, where a product's is B times A."""
    if name == "token_embd.weight" and factor == "B":
        matrix = matrix.transposed()
    elif name == "token_types.weight":
        factor = "B" if factor == "A" else "A"
    return f"{name}.lora_{factor.lower()}", matrix
