"""Checks the settings of the ops that an architecture fills in itself."""

import math

import attrs
import numpy as np

from inferloom import ops
from inferloom.errors import ModelFileError, PluginError


def checked_attention(attention: ops.Attention) -> ops.Attention:
    """The same attention with its tables as float32, and no `value_size` that changes nothing."""
    heads, kv_heads = attention.heads, attention.kv_heads
    if heads % kv_heads:
        raise ModelFileError(f"{heads} heads cannot share {kv_heads} key/value heads evenly.")
    slopes, bias, sinks = (
        None if table is None else np.ascontiguousarray(table, np.float32)
        for table in (attention.alibi_slopes, attention.relative_bias, attention.sinks)
    )
    for name, per_head in (("ALiBi slopes", slopes), ("sinks", sinks)):
        if per_head is not None and per_head.shape != (heads,):
            raise ModelFileError(f"{heads} heads cannot take {name} {list(per_head.shape)}.")
    if bias is not None and (bias.ndim != 2 or len(bias) != heads or bias.shape[1] % 2 == 0):
        raise ModelFileError(f"{heads} heads cannot take a relative bias {list(bias.shape)}.")
    if attention.window is not None and attention.window < 1:
        raise ModelFileError(f"An attention window of {attention.window} hides every token.")
    if attention.kind == "cross" and (attention.window or not (slopes is bias is None)):
        raise PluginError("Cross attention takes no window, ALiBi or relative bias.")
    size = attention.value_head_size
    if size < 1 or (attention.is_latent and size > attention.head_size):
        raise ModelFileError(f"Heads of {attention.head_size} cannot have values of {size}.")
    return attrs.evolve(
        attention,
        alibi_slopes=slopes,
        relative_bias=bias,
        sinks=sinks,
        value_size=None if size == attention.head_size else int(size),
    )


def checked_route(route: ops.Route, experts: int, router: str) -> ops.Route:
    """The same route with its bias as float32, and one group unless groups make a difference."""
    if not 1 <= route.used <= experts:
        raise ModelFileError(f"{router} has {experts} experts, so a token cannot use {route.used}.")
    if not math.isfinite(route.scale):
        raise ModelFileError(f"The weights of {router} cannot be scaled by {route.scale}.")
    bias = None if route.bias is None else np.ascontiguousarray(route.bias, np.float32)
    if bias is not None and bias.shape != (experts,):
        raise ModelFileError(
            f"The {experts} experts of {router} cannot take a bias {list(bias.shape)}."
        )
    if route.groups == route.groups_used:
        return attrs.evolve(route, bias=bias, groups=1, groups_used=1, group_top=1)
    if not 1 <= route.groups_used < route.groups or experts % route.groups:
        raise ModelFileError(
            f"The {experts} experts of {router} cannot form {route.groups} equal groups of which "
            f"{route.groups_used} are used."
        )
    size = experts // route.groups
    if route.used > route.groups_used * size or not 1 <= route.group_top <= size:
        raise ModelFileError(
            f"Groups of {size} experts are too small for {router} to rank each by its best "
            f"{route.group_top}, and to choose {route.used} from {route.groups_used} of them."
        )
    return attrs.evolve(route, bias=bias)
