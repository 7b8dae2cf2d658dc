"""A transformers folder of a mixture of experts, under GGUF's keys and with its experts stacked."""

import collections
import re
from collections.abc import Mapping
from typing import Any

import attrs

from inferloom import Checkpoint, Config, Tensor
from inferloom.errors import ModelFileError
from inferloom_layers._decoder_huggingface import LAYER, translate_decoder
from inferloom_layers._experts import DENSE_LAYERS_KEY, read_expert_counts
from inferloom_layers._stacks import split_gate_and_up, stacked, transposed

_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
_BLOCK_NAMES = {
    # An expert's number stays in its tensors' names until they are stacked.
    r"experts\.(\d+)\.(?:gate_proj|w1)": r"ffn_gate_exps.\2",
    r"experts\.(\d+)\.(?:up_proj|w3)": r"ffn_up_exps.\2",
    r"experts\.(\d+)\.(?:down_proj|w2)": r"ffn_down_exps.\2",
    r"(?:experts\.gate_up_proj|input_linear)": "ffn_gate_up_exps",
    r"(?:experts\.down_proj|output_linear)": "ffn_down_exps",
    r"experts\.(gate_up|down)_proj_bias": r"ffn_\2_exps.bias",
    r"(?:gate|router|router\.layer)": "ffn_gate_inp",
    r"(?:(?:gate\.)?e_score_correction_bias|expert_bias)": "exp_probs_b.bias",
    r"shared_experts?\.(gate|up|down)_proj": r"ffn_\2_shexp",
    "shared_expert_gate": "ffn_gate_inp_shexp",
}
_NAMES = {
    rf"{LAYER}(?:mlp|block_sparse_moe|feed_forward)\.{old}": rf"blk.\1.{new}"
    for old, new in _BLOCK_NAMES.items()
}
_ONE_EXPERT = re.compile(r"(.*_exps)\.(\d{1,9})(\.weight|\.bias)")


def translate_expert_decoder(
    checkpoint: Checkpoint,
    architecture: str,
    *,
    defaults: Mapping[str, Any] = {},
    settings: Mapping[str, Any] = {},
    names: Mapping[str, str] = {},
    alternating: bool = False,
    **options: Any,
) -> Checkpoint:
    """`translate_decoder`, and the experts: how many there are and are used, and their tensors.

    `alternating` says that the rows of a fused gate and up matrix take turns, as in gpt-oss.
    """
    own = checkpoint.config
    c = own.with_defaults(defaults)
    count_key = next((k for place in (own, c) for k in _COUNT_KEYS if k in place), _COUNT_KEYS[0])
    experts, used = read_expert_counts(c, count_key, "num_experts_per_tok")
    view = translate_decoder(
        checkpoint,
        architecture,
        defaults=defaults,
        settings={"expert_count": experts, "expert_used_count": used, **settings},
        names={**names, **{old: new for old, new in _NAMES.items() if old not in names}},
        **options,
    )
    for name, tensor in view.tensors.items():
        if name.endswith(".ffn_gate_inp.weight") and tensor.row_count != experts:
            raise c.wrong(count_key, f"the {tensor.row_count} that the router {name} chooses among")
    view = view.with_tensors(_stack_separate_experts(view, c, count_key))
    view = view.with_tensors(_split_fused_stacks(view, alternating))
    shown = {view.config.prefix + key: value for key, value in _keys_of_tensors(view).items()}
    return attrs.evolve(view, metadata={**shown, **view.metadata})


def _stack_separate_experts(view: Checkpoint, c: Config, count_key: str) -> dict[str, Any]:
    changes: dict[str, Tensor | None] = {}
    stacks: dict[str, dict[int, Tensor]] = collections.defaultdict(dict)
    for name, tensor in view.tensors.items():
        if match := _ONE_EXPERT.fullmatch(name):
            stacks[match[1] + match[3]][int(match[2])] = tensor
            changes[name] = None
    count = c.integer(count_key)
    for name, matrices in stacks.items():
        if name in view.tensors:
            raise ModelFileError(f"{view.source} holds {name} both stacked and expert by expert.")
        if max(matrices) >= count:
            raise c.wrong(count_key, f"above {max(matrices)}, since {name} has that expert")
        for index in range(count):
            if index not in matrices:
                raise ModelFileError(f"{view.source} lacks expert {index} of {count} for {name}.")
            if (found := _form(matrices[index])) != _form(matrices[0]):
                raise ModelFileError(
                    f"{view.source} has {found} as expert {index} of {name}, but "
                    f"{_form(matrices[0])} as expert 0."
                )
        in_order = [matrices[index] for index in range(count)]
        changes[name] = stacked(name, count, in_order.__getitem__, *in_order)
    return changes


def _form(tensor: Tensor) -> str:
    return f"{tensor.type.name} {list(tensor.shape)}"


def _split_fused_stacks(view: Checkpoint, alternating: bool) -> dict[str, Tensor | None]:
    changes: dict[str, Tensor | None] = {}
    for name, fused in view.tensors.items():
        if name.endswith(".ffn_gate_up_exps.bias"):
            changes |= {name: None, **split_gate_and_up(fused, alternating=alternating)}
        elif name.endswith((".ffn_gate_up_exps", ".ffn_gate_up_exps.weight")):
            down_name = name.replace("gate_up", "down")
            fused, down = _as_out_by_in(fused, view.tensors.get(down_name), view.source)
            # transformers stores a stack without the suffix that llama.cpp needs.
            stem = name.removesuffix(".weight")
            parts = split_gate_and_up(
                attrs.evolve(fused, name=f"{stem}.weight"), alternating=alternating
            )
            changes |= {name: None, down_name: None, **parts}
            changes[stem.replace("gate_up", "down") + ".weight"] = down
    return changes


def _as_out_by_in(fused: Tensor, down: Tensor | None, source: str) -> tuple[Tensor, Tensor]:
    """Some folders store both stacks as `[experts, in, out]`. One may be square, but never both."""
    if down is None:
        raise ModelFileError(f"{source} has {fused.name}, but lacks those experts' down matrices.")
    # Blocks always run along the inputs, so beside a plain stack the shapes could mislead.
    if len(down.shape) == 3 and fused.type.block_size == down.type.block_size:
        experts, rows, columns = down.shape
        if fused.shape == (experts, 2 * columns, rows):
            return fused, down
        if fused.shape == (experts, columns, 2 * rows):
            return transposed(fused), transposed(down)
    raise ModelFileError(
        f"{source} has {_form(fused)} as {fused.name}, which does not go with {_form(down)} as "
        f"{down.name}."
    )


def _keys_of_tensors(view: Checkpoint) -> dict[str, Any]:
    """The settings that each family spells its own way, but that the tensors show."""
    keys: dict[str, Any] = {}
    dense_layers = []
    for name, tensor in view.tensors.items():
        match name.split("."):
            case ["blk", _, "ffn_down_exps", "weight"]:
                keys["expert_feed_forward_length"] = tensor.columns
            case ["blk", _, "ffn_down_shexp", "weight"]:
                keys["expert_shared_feed_forward_length"] = tensor.columns
            case ["blk", index, "ffn_down", "weight"]:
                if f"blk.{index}.ffn_gate_inp.weight" not in view.tensors:
                    dense_layers.append(int(index))
    dense_layers.sort()
    if dense_layers != list(range(len(dense_layers))):
        keys[DENSE_LAYERS_KEY] = dense_layers
    elif dense_layers:
        keys["leading_dense_block_count"] = len(dense_layers)
    return keys
