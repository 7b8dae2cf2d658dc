"""Stacks in which some layers have a recurrent mixer and the rest attention."""

from collections.abc import Collection

from inferloom import Config, Graph, Scan, Tensor, Value
from inferloom.errors import ModelFileError
from inferloom.tensor import F32
from inferloom_layers._attention import count_at, is_causal
from inferloom_layers._layer import RECURRENT_FLAGS_KEY, Block, Layer, read_draft_blocks
from inferloom_layers._projection import expect_shape

_INTERVAL_KEY = "full_attention_interval"
_ATTENTION_TYPES = ("full_attention", "attention")


def hybrid_mixer(g: Graph, x: Value, layer: Layer, *, recurrent: Block, attention: Block) -> Value:
    """Apply whichever of the two mixers the model's settings give this layer."""
    if not is_causal(layer.config):
        raise layer.config.unsupported("attention.causal", "recurrent layers only look back")
    return (recurrent if _is_recurrent(layer) else attention)(g, x, layer)


def _is_recurrent(layer: Layer) -> bool:
    c = layer.config
    if layer.index in read_draft_blocks(c):
        return False
    if RECURRENT_FLAGS_KEY in c:
        flags = c.numbers(RECURRENT_FLAGS_KEY)
        if layer.index >= len(flags):
            raise c.wrong(RECURRENT_FLAGS_KEY, "a flag for each layer")
        return bool(flags[layer.index])
    if _INTERVAL_KEY in c:
        return (layer.index + 1) % c.integer(_INTERVAL_KEY) != 0
    return count_at(c, "attention.head_count_kv", layer.index, minimum=0) == 0


def read_scan(c: Config, *, is_delta: bool, is_tiled: bool = False) -> Scan:
    """GGUF has these keys from Mamba, so two of them are not named for what they hold."""
    heads, key_heads = c.integer("ssm.time_step_rank"), c.integer("ssm.group_count")
    if heads % key_heads:
        raise c.wrong("ssm.group_count", f"a divisor of the {heads} value heads")
    if (width := c.integer("ssm.inner_size")) % heads:
        raise c.wrong("ssm.inner_size", f"a multiple of the {heads} value heads")
    return Scan(
        heads=heads,
        value_size=width // heads,
        key_heads=key_heads,
        key_size=c.integer("ssm.state_size"),
        is_delta=is_delta,
        is_tiled=is_tiled,
    )


def read_step_bias(layer: Layer) -> Tensor:
    """What is added to a scan's time step before the softplus."""
    if (bias := layer.weights["ssm_dt"].bias) is None:
        name = f"blk.{layer.index}.ssm_dt.bias"
        raise ModelFileError(f"{layer.config.source} lacks the tensor {name!r}.")
    return bias


def translate_layer_types(c: Config, recurrent: Collection[str]) -> list[bool]:
    """Whether each of `layer_types` is one of the family's names for a recurrent layer."""
    kinds, known = c.get("layer_types"), (*recurrent, *_ATTENTION_TYPES)
    if not isinstance(kinds, list) or len(kinds) != c.integer("num_hidden_layers"):
        raise c.wrong("layer_types", "a list with an entry for each layer")
    if any(kind not in known for kind in kinds):
        raise c.unsupported("layer_types", f"each layer must have {' or '.join(known)}")
    return [kind in recurrent for kind in kinds]


def translate_taps(tensor: Tensor, width: int, taps: int) -> Tensor:
    """A convolution's weight as GGUF has it: without PyTorch's middle axis, and as float32."""
    return expect_shape(tensor, width, 1, taps).converted(F32).slice_rows(0, width)
