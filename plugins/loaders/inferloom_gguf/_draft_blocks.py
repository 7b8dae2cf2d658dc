"""Leaves out a model's prediction head, which is its last blocks, for `convert --no-mtp`."""

import re

import attrs
import numpy as np

from inferloom import Checkpoint

_COUNT_KEY = "nextn_predict_layers"
_KEYS_BY_LAYER = (
    "feed_forward_length",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.recurrent_layers",
)


def without_draft_blocks(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    if not (drafts := c.integer(_COUNT_KEY, 0, minimum=0)):
        return checkpoint
    blocks = c.integer("block_count")
    if drafts >= blocks:
        raise c.wrong(_COUNT_KEY, f"below the {blocks} blocks, which include them")
    kept = blocks - drafts
    metadata = {**checkpoint.metadata, c.prefix + "block_count": kept}
    del metadata[c.prefix + _COUNT_KEY]
    for key in (c.prefix + each for each in _KEYS_BY_LAYER):
        if np.ndim(metadata.get(key, 0)):
            metadata[key] = metadata[key][:kept]
    matches = (re.match(r"blk\.(\d{1,9})\.", name) for name in checkpoint.tensors)
    dropped = dict.fromkeys(at.string for at in matches if at and kept <= int(at[1]) < blocks)
    return attrs.evolve(checkpoint.with_tensors(dropped), metadata=metadata)
