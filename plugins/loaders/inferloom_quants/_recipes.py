"""The values of `quantize=`. Each gives a tensor the type that llama.cpp's tools would give it."""

import logging
import re
from functools import partial

import attrs

from inferloom import Checkpoint
from inferloom.arrays import Bytes
from inferloom.errors import InvalidInput
from inferloom.loader import Quantization
from inferloom.tensor import F32, Tensor, TracedRead, WeightType
from inferloom_quants._types import WEIGHT_TYPES

_log = logging.getLogger("inferloom.quants")

# Small tables whose errors reach every token. llama.cpp reads most of them only as F32.
_SMALL = re.compile(
    r"(.*_norm|.*position_embd|token_types|.*attn_rel_b|.*ffn_gate_inp|.*ssm_conv1d"
    r"|.*shortconv\.conv|cls\.output)\.weight"
)
_VALUES = re.compile(r".*attn_(v|qkv|qkv_gate|kv_b)\.weight")
_KEYS = re.compile(r".*attn_k\.weight")
_ATTENTION_OUTPUTS = re.compile(r".*attn_output\.weight")
_DOWNS = re.compile(r".*\.ffn_down(_exps|_shexp)?\.weight")
_EXPERTS = re.compile(r".*_exps\.weight")
_PER_LAYER_PROJECTION = "per_layer_model_proj.weight"  # Gemma 4's, which keeps its type
# For rows that are no multiple of the K-quants' 256 values.
_FALLBACK_TYPES = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


@attrs.frozen
class _Recipe:
    name: str
    file_type: int
    """GGUF's label for the recipe."""
    base: str
    head: str
    sensitive: str | None = None
    """For half of the value and down projections."""
    experts: str | None = None
    attention_output: str | None = None
    """In a model of eight experts."""


_RECIPES = (
    _Recipe("F32", 0, base="F32", head="F32"),
    _Recipe("F16", 1, base="F16", head="F16"),
    _Recipe("BF16", 32, base="BF16", head="BF16"),
    _Recipe("Q8_0", 7, base="Q8_0", head="Q8_0"),
    _Recipe("Q4_0", 2, base="Q4_0", head="Q6_K"),
    _Recipe("Q4_1", 3, base="Q4_1", head="Q6_K"),
    _Recipe("Q5_0", 8, base="Q5_0", head="Q6_K"),
    _Recipe("Q5_1", 9, base="Q5_1", head="Q6_K"),
    _Recipe("Q4_K_M", 15, base="Q4_K", head="Q6_K", sensitive="Q6_K", attention_output="Q5_K"),
    _Recipe("Q5_K_M", 17, base="Q5_K", head="Q6_K", sensitive="Q6_K"),
    _Recipe("Q6_K", 18, base="Q6_K", head="Q6_K"),
    _Recipe("MXFP4_MOE", 38, base="Q8_0", head="Q8_0", experts="MXFP4"),
)


def widen_small_tensors(checkpoint: Checkpoint) -> Checkpoint:
    """Store as F32 the vectors and small tables that every recipe keeps exact."""
    small = {name: tensor for name, tensor in checkpoint.tensors.items() if _is_small(tensor)}
    return checkpoint.with_tensors({name: tensor.converted(F32) for name, tensor in small.items()})


def _apply(recipe: _Recipe, checkpoint: Checkpoint) -> Checkpoint:
    tensors = checkpoint.tensors
    wanted = _wanted_types(recipe, checkpoint)
    types = {name: _fitting_type(tensor, wanted[name]) for name, tensor in tensors.items()}

    rounded_twice = {
        tensor.type.name
        for name, tensor in tensors.items()
        if tensor.type.block_size > 1 and tensor.type != types[name]
    }
    if rounded_twice:
        _log.warning(
            "%s is already quantized (%s), so %s keeps those errors and may add its own. "
            "Start from F16, BF16 or F32 weights for the best quality.",
            checkpoint.source,
            ", ".join(sorted(rounded_twice)),
            recipe.name,
        )
    return attrs.evolve(
        checkpoint,
        metadata={**checkpoint.metadata, "general.file_type": recipe.file_type},
        tensors={name: _stored_as(tensor, types[name]) for name, tensor in tensors.items()},
    )


def _wanted_types(recipe: _Recipe, checkpoint: Checkpoint) -> dict[str, str]:
    tensors = checkpoint.tensors
    wanted = dict.fromkeys(tensors, recipe.base)
    if recipe.sensitive:
        wanted |= dict.fromkeys(_sensitive_names(checkpoint), recipe.sensitive)
    by_role = {_EXPERTS: recipe.experts}
    # llama.cpp's rule for Mixtral, whose attention is so small a part that more bits cost little.
    if _expert_count(checkpoint) == 8 and WEIGHT_TYPES[recipe.base].block_size > 1:
        by_role |= {_KEYS: "Q8_0", _VALUES: "Q8_0", _ATTENTION_OUTPUTS: recipe.attention_output}
    for role, kind in by_role.items():
        if kind:
            wanted |= dict.fromkeys(filter(role.fullmatch, tensors), kind)
    tables = ("token_embd.weight", "per_layer_token_embd.weight")
    heads = ("output.weight",) if "output.weight" in tensors else tables
    wanted |= dict.fromkeys(heads, recipe.head)
    if projection := tensors.get(_PER_LAYER_PROJECTION):
        wanted[_PER_LAYER_PROJECTION] = projection.type.name
    return wanted


def _sensitive_names(checkpoint: Checkpoint) -> list[str]:
    values, downs = (
        sorted(filter(role.fullmatch, checkpoint.tensors), key=_layer_order)
        for role in (_VALUES, _DOWNS)
    )
    chosen = [name for index, name in enumerate(values) if _gets_more_bits(index, len(values))]
    if not _expert_count(checkpoint):
        return chosen + [name for i, name in enumerate(downs) if _gets_more_bits(i, len(downs))]
    # A layer of a mixture may have two down projections, so the layers' own numbers count.
    layers = checkpoint.config.integer("block_count")
    numbered = ((name, re.match(r"blk\.(\d{1,9})\.", name)) for name in downs)
    return chosen + [name for name, at in numbered if at and _gets_more_bits(int(at[1]), layers)]


def _gets_more_bits(index: int, count: int) -> bool:
    """The first and last eighth of the layers, and every third one between."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def _expert_count(checkpoint: Checkpoint) -> int:
    return checkpoint.config.integer("expert_count", 0, minimum=0)


def _layer_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(8), name)


def _is_small(tensor: Tensor) -> bool:
    name = tensor.name
    return tensor.row_count == 1 or not name.endswith("weight") or bool(_SMALL.fullmatch(name))


def _fitting_type(tensor: Tensor, wanted: str) -> WeightType:
    if _is_small(tensor):
        return F32
    choices = (WEIGHT_TYPES[kind] for kind in (wanted, _FALLBACK_TYPES.get(wanted, wanted), "F16"))
    return next(kind for kind in choices if tensor.columns % kind.block_size == 0)


def _stored_as(tensor: Tensor, weight_type: WeightType) -> Tensor:
    if tensor.type == weight_type:
        return tensor
    converted = tensor.converted(weight_type)

    def read(start: int, stop: int) -> Bytes:
        try:
            return converted.read(start, stop)
        except InvalidInput as error:
            raise InvalidInput(
                f"The tensor {tensor.name!r} cannot be stored as {weight_type.name}. {error}"
            ) from None

    return attrs.evolve(converted, read=TracedRead(read, (converted,)))


QUANTIZATIONS = [
    Quantization(name=recipe.name, apply=partial(_apply, recipe)) for recipe in _RECIPES
]
