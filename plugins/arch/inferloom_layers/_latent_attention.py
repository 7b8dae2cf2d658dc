"""Multi-head latent attention (DeepSeek-V2, 2024), in the form that caches only the latent.

A head's key is `[K @ latent | rotated]` and its value is `V @ latent`. Moving `K` to the query and
`V` behind the attention leaves one key, `[latent | rotated]`, that all heads read.
"""

import attrs

from inferloom import Attention, Checkpoint, Config, Graph, Rope, Route, Tensor, Value, Weights
from inferloom.errors import ModelFileError
from inferloom_layers._attention import read_attention
from inferloom_layers._layer import Layer
from inferloom_layers._projection import Projection
from inferloom_layers._rope import Pairing, read_rope, yarn_magnitude
from inferloom_layers._stacks import stacked, transposed

YARN_WEIGHT_KEY = "rope.scaling.yarn_log_multiplier"
"""A tenth of transformers' `mscale_all_dim`."""

_INNER_EPSILON = 1e-6  # transformers does not give the two inner norms the model's own


def latent_attention(g: Graph, x: Value, layer: Layer, *, rope: Pairing = "adjacent") -> Value:
    """The mixer of DeepSeek V2 and V3, GLM-4.7-Flash and MiniCPM3. `rope` is the pairing."""
    w, c = layer.weights, layer.config
    usual = read_attention(layer)
    heads, rank = usual.heads, c.integer("attention.kv_lora_rank")
    size, rotated = _head_size(c), c.integer("rope.dimension_count")
    if rotated >= size:
        raise c.wrong("rope.dimension_count", f"below the size of a head, {size}")
    rotation, gain = _read_yarn(
        c, read_rope(g, layer, attrs.evolve(usual, head_size=rotated), rope)
    )
    key_stack, value_stack = _stacks(layer, heads, size - rotated)

    h, to_q = x, w["attn_q"]
    if "attn_q_a" in w:
        h = g.rms_norm(g.linear(x, w["attn_q_a"]), w["attn_q_a_norm"], _INNER_EPSILON)
        to_q = w["attn_q_b"]
    parts = Projection.read(to_q, heads * size).split([size - rotated, rotated], groups=heads)
    q_plain, q_rotated = (project(g, h) for project in parts)
    latent, k_rotated = g.split(g.linear(x, w["attn_kv_a_mqa"]), [rank, rotated])
    latent = g.rms_norm(latent, w["attn_kv_a_norm"], _INNER_EPSILON)
    k = g.concatenate(latent, g.rope(k_rotated, rotation))

    # Each head has a matrix of its own, as an expert has. A route that uses them all gives them
    # in order, whatever its logits are.
    every_head = g.route(g.split(q_rotated, [heads, q_rotated.width - heads])[0], Route(used=heads))
    absorbed = g.expert_linear(q_plain, key_stack, every_head)
    q = g.concatenate(absorbed, g.rope(q_rotated, rotation), heads=heads)

    attention = Attention(
        heads=heads,
        kv_heads=1,
        head_size=rank + rotated,
        value_size=rank,
        is_latent=True,
        kind=usual.kind,
        window=usual.window,
        scale=gain * size**-0.5,
    )
    values = g.expert_linear(g.attention(q, k, None, attention), value_stack, every_head)
    return g.linear(values, w["attn_output"])


def _head_size(c: Config) -> int:
    """Files with the two stacks give the size of the cached key as `attention.key_length`."""
    has_own_key = "attention.key_length_mla" in c
    return c.integer("attention.key_length_mla" if has_own_key else "attention.key_length")


def _read_yarn(c: Config, rope: Rope) -> tuple[Rope, float]:
    """The rope, and a gain on the scores: these models move YaRN's magnitude to the whole head."""
    weight = 10 * c.number(YARN_WEIGHT_KEY, 0.0)
    if not weight or c.get("rope.scaling.type") != "yarn":
        return rope, 1.0
    factor = c.number("rope.scaling.factor", 1.0)
    rope = attrs.evolve(rope, magnitude=rope.magnitude / yarn_magnitude(factor))
    return rope, yarn_magnitude(factor, weight) ** 2


def _stacks(layer: Layer, heads: int, plain_size: int) -> tuple[Weights, Weights]:
    """Each head's transposed `K` and its `V`, which older files hold in one matrix."""
    w = layer.weights
    if "attn_kv_b" in w:
        whole, scale = w["attn_kv_b"].weight, w["attn_kv_b"].scale
        parts = split_keys_and_values(whole, heads, plain_size)
        if scale is not None:
            parts |= {name.replace(".weight", ".scale"): scale for name in parts}
        views = Checkpoint(source=layer.config.source, metadata={}, tensors=parts)
        w = Weights(views)[whole.name.partition(".attn_kv_b")[0]]
    return w["attn_k_b"], w["attn_v_b"]


def split_keys_and_values(whole: Tensor, heads: int, plain_size: int) -> dict[str, Tensor]:
    """Take `attn_kv_b` apart into GGUF's stacks `attn_k_b` and `attn_v_b`."""
    rows, left_over = divmod(whole.row_count, heads)
    if len(whole.shape) != 2 or left_over or rows <= plain_size:
        raise ModelFileError(
            f"{whole.name} has shape {list(whole.shape)}, which cannot hold {plain_size} rows of "
            f"keys and some of values for each of {heads} heads."
        )

    def part(name: str, first: int, last: int) -> Tensor:
        def of_head(head: int) -> Tensor:
            return whole.slice_rows(head * rows + first, head * rows + last)

        return stacked(whole.name.replace("attn_kv_b", name), heads, of_head, whole, first, last)

    stacks = transposed(part("attn_k_b", 0, plain_size)), part("attn_v_b", plain_size, rows)
    return {stack.name: stack for stack in stacks}
