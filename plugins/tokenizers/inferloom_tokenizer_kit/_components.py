"""The stages of tokenizer.json, which the `tokenizers` library calls components."""

from collections.abc import Mapping
from typing import Any, TypeAlias

Component: TypeAlias = Mapping[str, Any]
"""A normalizer, pre-tokenizer or post-processor, as tokenizer.json writes it."""


def flatten(component: Component | None) -> list[Component]:
    """List the components in order, with nested `Sequence`s expanded."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    (inner,) = (value for value in component.values() if isinstance(value, list))
    return [leaf for item in inner for leaf in flatten(item)]
