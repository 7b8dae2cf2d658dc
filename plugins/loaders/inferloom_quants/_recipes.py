"""The values of `quantize=`. Each gives a tensor the type that llama.cpp's tools would give it."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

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
_FALLBACK_TYPES = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    "IQ4_XS": "IQ4_NL",
}

_ByLayer: TypeAlias = Callable[["_Place"], str | None]


class _Place(NamedTuple):
    """Where a value or down projection stands among its kind, and what else decides its type."""

    number: int
    layers: int
    has_few_values: bool
    """Four query heads or more share a head of values, so more bits there cost little."""
    is_calibrated: bool

    def is_in_first(self, part: int) -> bool:
        return self.number < self.layers // part


def _always(kind: str) -> _ByLayer:
    return lambda place: kind


def _q6_k_for_half(place: _Place) -> str | None:
    """The first and last eighth of the layers, and every third one between."""
    eighth, index = place.layers // 8, place.number
    is_outer = not eighth <= index < 7 * place.layers // 8
    return "Q6_K" if is_outer or (index - eighth) % 3 == 2 else None


def _first_eighth(kind: str, *, if_calibrated: bool | None = None) -> _ByLayer:
    return lambda at: (
        kind if at.is_in_first(8) and if_calibrated in (None, at.is_calibrated) else None
    )


@attrs.frozen
class _Recipe:
    name: str
    file_type: int
    """GGUF's label for the recipe."""
    base: str
    head: str = "Q6_K"
    values: _ByLayer | None = None
    downs: _ByLayer | None = None
    experts: str | None = None
    attention_output: str | None = None
    mixtral_attention_output: str | None = None

    def __call__(self, checkpoint: Checkpoint, *, is_calibrated: bool = False) -> Checkpoint:
        wanted = _wanted_types(self, checkpoint, is_calibrated)
        return _with_types(checkpoint, wanted, self.name, self.file_type)


_Q5_K_IN_MIXTRAL: dict[str, Any] = {"mixtral_attention_output": "Q5_K"}
_HALF_IN_Q6_K: dict[str, Any] = {"values": _q6_k_for_half, "downs": _q6_k_for_half}
_IQ4: dict[str, Any] = _Q5_K_IN_MIXTRAL | {
    "values": lambda at: "Q5_K" if at.has_few_values else None,
    "downs": _first_eighth("Q5_K", if_calibrated=False),
}
_RECIPES = (
    _Recipe("F32", 0, "F32", head="F32"),
    _Recipe("F16", 1, "F16", head="F16"),
    _Recipe("BF16", 32, "BF16", head="BF16"),
    _Recipe("Q8_0", 7, "Q8_0", head="Q8_0"),
    _Recipe("Q4_0", 2, "Q4_0", downs=_first_eighth("Q4_1", if_calibrated=True)),
    _Recipe("Q4_1", 3, "Q4_1"),
    _Recipe("Q5_0", 8, "Q5_0", downs=_first_eighth("Q5_1", if_calibrated=True)),
    _Recipe("Q5_1", 9, "Q5_1"),
    _Recipe(
        "Q2_K",
        10,
        "Q2_K",
        values=lambda at: "Q4_K" if at.has_few_values else "Q3_K",
        downs=_always("Q3_K"),
        attention_output="Q3_K",
        **_Q5_K_IN_MIXTRAL,
    ),
    _Recipe("Q3_K_S", 11, "Q3_K", **_Q5_K_IN_MIXTRAL),
    _Recipe(
        "Q3_K_M",
        12,
        "Q3_K",
        values=lambda at: "Q5_K" if at.number < 2 else "Q4_K",
        downs=lambda at: "Q5_K" if at.is_in_first(16) else "Q4_K",
        attention_output="Q4_K",
        **_Q5_K_IN_MIXTRAL,
    ),
    _Recipe(
        "Q3_K_L", 13, "Q3_K", values=_always("Q5_K"), downs=_always("Q5_K"), attention_output="Q5_K"
    ),
    _Recipe(
        "Q4_K_S",
        14,
        "Q4_K",
        values=lambda at: "Q5_K" if at.number < 4 else None,
        downs=_first_eighth("Q5_K"),
        **_Q5_K_IN_MIXTRAL,
    ),
    _Recipe("Q4_K_M", 15, "Q4_K", **_HALF_IN_Q6_K, **_Q5_K_IN_MIXTRAL),
    _Recipe("Q5_K_S", 16, "Q5_K"),
    _Recipe("Q5_K_M", 17, "Q5_K", **_HALF_IN_Q6_K),
    _Recipe("Q6_K", 18, "Q6_K"),
    _Recipe("IQ4_NL", 25, "IQ4_NL", **_IQ4),
    _Recipe("IQ4_XS", 30, "IQ4_XS", **_IQ4),
    _Recipe("MXFP4_MOE", 38, "Q8_0", head="Q8_0", experts="MXFP4"),
)


def widen_small_tensors(checkpoint: Checkpoint) -> Checkpoint:
    """Store as F32 the vectors and small tables that every recipe keeps exact."""
    small = {name: tensor for name, tensor in checkpoint.tensors.items() if _is_small(tensor)}
    return checkpoint.with_tensors({name: tensor.converted(F32) for name, tensor in small.items()})


def apply_for_calibration(recipe: Quantization, checkpoint: Checkpoint) -> Checkpoint:
    """As `recipe.apply`, with the types that llama.cpp chooses when it has an importance matrix."""
    if isinstance(recipe.apply, _Recipe):
        return recipe.apply(checkpoint, is_calibrated=True)
    return recipe.apply(checkpoint)


def apply_types(checkpoint: Checkpoint, types: Mapping[str, str]) -> Checkpoint:
    """A recipe that names each tensor's type. Small tensors and odd widths are treated as usual."""
    sizes = Counter[str]()
    for name, tensor in checkpoint.tensors.items():
        _check_named_type(tensor, types.get(name))
        sizes[_fitting_type(tensor, types[name]).name] += tensor.row_count * tensor.columns
    commonest = sizes.most_common(1)[0][0]
    labels = (each.file_type for each in _RECIPES if commonest in (each.base, each.experts))
    # A type that no recipe writes has been kept from the source, so its label stays too.
    label = next(labels, checkpoint.metadata.get("general.file_type", 0))
    return _with_types(checkpoint, types, "quantizing it again", label)


def _check_named_type(tensor: Tensor, wanted: str | None) -> None:
    if wanted is None:
        raise InvalidInput(f"types has no type for {tensor.name!r}, but needs one for each tensor.")
    choices = [name for name, kind in WEIGHT_TYPES.items() if kind.quantize or kind == tensor.type]
    if wanted not in choices and not _is_small(tensor):
        raise InvalidInput(
            f"The tensor {tensor.name!r} cannot be stored as {wanted!r:.40}. "
            f"Choose one of: {', '.join(choices)}."
        )


def _with_types(
    checkpoint: Checkpoint, wanted: Mapping[str, str], recipe: str, file_type: int
) -> Checkpoint:
    tensors = checkpoint.tensors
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
            recipe,
        )
    return attrs.evolve(
        checkpoint,
        metadata={**checkpoint.metadata, "general.file_type": file_type},
        tensors={name: _stored_as(tensor, types[name]) for name, tensor in tensors.items()},
    )


def _wanted_types(recipe: _Recipe, checkpoint: Checkpoint, is_calibrated: bool) -> dict[str, str]:
    tensors = checkpoint.tensors
    wanted = dict.fromkeys(tensors, recipe.base)
    has_few_values = _query_heads_per_value_head(checkpoint) >= 4
    for role, rule in ((_VALUES, recipe.values), (_DOWNS, recipe.downs)):
        for name, index, count in _numbered(role, checkpoint):
            if rule and (kind := rule(_Place(index, count, has_few_values, is_calibrated))):
                wanted[name] = kind
    by_role = {_EXPERTS: recipe.experts, _ATTENTION_OUTPUTS: recipe.attention_output}
    # llama.cpp's rule for Mixtral, whose attention is so small a part that more bits cost little.
    if _expert_count(checkpoint) == 8 and WEIGHT_TYPES[recipe.base].block_size > 1:
        by_role |= {
            _KEYS: "Q8_0",
            _VALUES: "Q8_0",
            _ATTENTION_OUTPUTS: recipe.mixtral_attention_output,
        }
    for role, kind in by_role.items():
        if kind:
            wanted |= dict.fromkeys(filter(role.fullmatch, tensors), kind)
    tables = ("token_embd.weight", "per_layer_token_embd.weight")
    heads = ("output.weight",) if "output.weight" in tensors else tables
    wanted |= dict.fromkeys(heads, recipe.head)
    if projection := tensors.get(_PER_LAYER_PROJECTION):
        wanted[_PER_LAYER_PROJECTION] = projection.type.name
    return wanted


def _numbered(role: re.Pattern[str], checkpoint: Checkpoint) -> list[tuple[str, int, int]]:
    """Each tensor of that role, its number, and how many numbers there are."""
    names = sorted(filter(role.fullmatch, checkpoint.tensors), key=_layer_order)
    if role is not _DOWNS or not _expert_count(checkpoint):
        return [(name, index, len(names)) for index, name in enumerate(names)]
    # A layer of a mixture may have two down projections, so the layers' own numbers count.
    layers = checkpoint.config.integer("block_count")
    matches = ((name, re.match(r"blk\.(\d{1,9})\.", name)) for name in names)
    return [(name, int(at[1]), layers) for name, at in matches if at]


def _query_heads_per_value_head(checkpoint: Checkpoint) -> float:
    """In the first layer. A recurrent one has none."""
    c = checkpoint.config
    heads = c.get("attention.head_count", 0)
    first = [
        np.ravel(each)[0] if np.size(each) else 0
        for each in (heads, c.get("attention.head_count_kv", heads))
    ]
    return float(first[0] / first[1]) if all(isinstance(x, np.integer) and x for x in first) else 0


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


QUANTIZATIONS = [Quantization(name=recipe.name, apply=recipe) for recipe in _RECIPES]
