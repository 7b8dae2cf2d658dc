"""Checks a router's settings against the number of its experts."""

import math

import attrs
import numpy as np

from inferloom import ops
from inferloom.errors import ModelFileError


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
