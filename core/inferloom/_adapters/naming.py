"""Brings an adapter's changes under the names, and into the row order, of its base model."""

import logging
import re
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from inferloom._adapters.low_rank import EMBEDDING, HEAD, LowRank, read_changes, summed
from inferloom._adapters.tracing import Trace
from inferloom._checkpoint.checkpoint import Checkpoint
from inferloom._graph.architecture import Architecture
from inferloom.errors import InferloomError, ModelFileError, UnsupportedModel

_FOLDER_HEAD = "lm_head.weight"
# The fused matrices that may hold a part, and the part's place there, counted in its own rows.
_FUSED = {
    "attn_q": ("attn_qkv", 0),
    "attn_k": ("attn_qkv", -2),
    "attn_v": ("attn_qkv", -1),
    "attn_qkv": ("attn_qkv_gate", 0),
    "attn_gate": ("attn_qkv_gate", -1),
    "ssm_beta": ("ssm_beta_alpha", 0),
    "ssm_alpha": ("ssm_beta_alpha", -1),
}
_FOLDER_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
}
_WITHOUT_HEAD = {"tie_word_embeddings": True}  # or a folder without tensors would lack one
_DECIDES_ORDER = re.compile(r".*(head_count|key_length|dimension_count|lora_rank|\.ssm\.).*")

_log = logging.getLogger("inferloom.loading")


def changes_for(
    base: Checkpoint,
    adapter: Checkpoint,
    architecture: Architecture,
    open_settings: Callable[[str], Checkpoint],
) -> dict[str, LowRank]:
    """`open_settings` opens a model without its weights. A tied head is changed under `HEAD`."""
    changes = read_changes(adapter)
    if adapter.architecture is None:
        changes = _translated(base, adapter, changes, architecture, open_settings)
    elif adapter.architecture != base.architecture:
        why = f"its architecture is {adapter.architecture!r:.80}, not {base.architecture!r}"
        raise _for_another_model(adapter, base, why)
    placed: dict[str, list[LowRank]] = {}
    for name, change in changes.items():
        name, change = _in_fused(base, name, change)
        matrix = base.tensors.get(name) or (name == HEAD and base.tensors.get(EMBEDDING)) or None
        _check_fit(adapter, base, name, change, None if matrix is None else matrix.shape)
        if name.removesuffix("weight") + "scale" in base.tensors:
            raise UnsupportedModel(f"{name!r} has a scale of its own, so it takes no adapter.")
        placed.setdefault(name, []).append(change)
    return {name: summed(parts) for name, parts in placed.items()}


def _translated(
    base: Checkpoint,
    adapter: Checkpoint,
    changes: dict[str, LowRank],
    architecture: Architecture,
    open_settings: Callable[[str], Checkpoint],
) -> dict[str, LowRank]:
    translate = architecture.from_huggingface
    if translate is None:
        raise UnsupportedModel(
            f"The architecture {architecture.name!r} reads no folders, so it takes adapters only "
            f"as GGUF, which {adapter.source} is not."
        )
    if (folder := base.untranslated) is not None:
        changes = dict(_in_folder(folder, adapter, *item) for item in changes.items())
    else:
        folder = _stand_in_folder(base, adapter, architecture, open_settings)
    shapes = {name: change.shape for name, change in changes.items()}
    trace = Trace(folder, shapes, lambda probed: translate(probed).tensors)
    reached = set().union(*map(trace.names_in, trace.reached))
    if not reached:
        raise _for_another_model(adapter, base, "the model uses none of its matrices")
    if unused := sorted(changes.keys() - reached):
        message = "%s changes %d matrices that the model does not use, such as %r."
        _log.warning(message, adapter.source, len(unused), unused[0])
    return {name: change for name in trace.reached if (change := trace.carry(name, changes))}


def _in_folder(
    folder: Checkpoint, adapter: Checkpoint, name: str, change: LowRank
) -> tuple[str, LowRank]:
    """Classes with and without a head name one matrix with different prefixes."""
    if name not in folder.tensors:
        if name == _FOLDER_HEAD:  # it is tied
            return name, change
        wanted = _without_wrappers(name)
        found = [
            own
            for own in folder.tensors
            if (plain := _without_wrappers(own)).endswith(wanted) or wanted.endswith(plain)
        ]
        name = found[0] if len(found) == 1 else name
    matrix = folder.tensors.get(name)
    _check_fit(adapter, folder, name, change, None if matrix is None else matrix.shape)
    return name, change


def _without_wrappers(name: str) -> str:
    return "".join(f".{part}" for part in name.split(".") if part != "model")


def _stand_in_folder(
    base: Checkpoint,
    adapter: Checkpoint,
    architecture: Architecture,
    open_settings: Callable[[str], Checkpoint],
) -> Checkpoint:
    """A GGUF's folder, without tensors. Its own keys serve if they translate back to themselves."""
    folder = Checkpoint(source=base.source, metadata=_usual_config(base, architecture), tensors={})
    if _translates_to(folder, base, architecture):
        return folder
    origin = adapter.metadata.get("general.base_model.0.name")
    try:
        config = {**open_settings(str(origin or "")).metadata, **_WITHOUT_HEAD}
        folder = attrs.evolve(folder, metadata=config)
    except InferloomError as error:
        why = str(error)
    else:
        if _translates_to(folder, base, architecture):
            return folder
        why = f"That of {origin} has other settings."
    raise UnsupportedModel(
        f"Fitting {adapter.source} to the GGUF {base.source} takes the config.json of the "
        f"adapter's base model. {why} Load that model's folder, or convert the adapter to GGUF."
    )


def _usual_config(base: Checkpoint, architecture: Architecture) -> dict[str, Any]:
    c = base.config
    config: dict[str, Any] = {name: c.get(key) for name, key in _FOLDER_KEYS.items() if key in c}
    return config | _WITHOUT_HEAD | {"model_type": next(iter(architecture.model_types), "")}


def _translates_to(folder: Checkpoint, base: Checkpoint, architecture: Architecture) -> bool:
    assert architecture.from_huggingface is not None
    try:
        keys = architecture.from_huggingface(folder).metadata
    except (InferloomError, LookupError):
        return False
    shared = filter(_DECIDES_ORDER.fullmatch, keys.keys() & base.metadata.keys())
    return all(np.array_equal(keys[key], base.metadata[key]) for key in shared)


def _in_fused(base: Checkpoint, name: str, change: LowRank) -> tuple[str, LowRank]:
    """Move a change to the fused matrix that holds its rows, if the model has no such part."""
    *block, part, suffix = f".{name}".split(".")
    if name in base.tensors or part not in _FUSED or change.up.ndim != 2:
        return name, change
    fused_part, place = _FUSED[part]
    fused = base.tensors.get(".".join([*block[1:], fused_part, suffix]))
    rows = len(change.up)
    if fused is None or fused.row_count <= max(1, -place) * rows:
        return name, change
    first = place * rows % fused.row_count
    up = np.pad(change.up, [(first, fused.row_count - first - rows), (0, 0)])
    return fused.name, LowRank(up, change.down)


def _check_fit(
    adapter: Checkpoint, base: Checkpoint, name: str, change: LowRank, shape: tuple[int, ...] | None
) -> None:
    if shape is None:
        raise _for_another_model(adapter, base, f"it changes {name!r:.100}, which the model lacks")
    if shape != change.shape:
        why = f"it has the shape {list(change.shape)} for {name!r:.100}, not {list(shape)}"
        raise _for_another_model(adapter, base, why)


def _for_another_model(adapter: Checkpoint, base: Checkpoint, why: str) -> ModelFileError:
    return ModelFileError(f"{adapter.source} is for another model than {base.source}: {why}.")
