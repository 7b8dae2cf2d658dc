"""The `info` command."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import click
import numpy as np

from inferloom import Checkpoint, UnsupportedModel, sources
from inferloom.registry import Registry
from inferloom_command_kit import (
    ModelOptions,
    command,
    download_bar,
    json_flag,
    json_line,
    model_flags,
    print_json,
    print_line,
    table,
)

_LONGEST_LIST = 16
_LONGEST_CELL = 100


def build(registry: Registry) -> click.Command:
    @command("info", "-m HuggingFaceTB/SmolLM2-135M-Instruct", "-m model.gguf --metadata --tensors")
    @click.option("--metadata", is_flag=True, help="Also list the GGUF keys.")
    @click.option("--tensors", is_flag=True, help="Also list the tensors.")
    @json_flag
    @model_flags(running=False)
    def info(model_options: ModelOptions, metadata: bool, tensors: bool, as_json: bool) -> None:
        """Check a model's tensors against its architecture, and say what it is and can do.

        No backend is started, so this is quick for a model of any size.
        """
        source = model_options.source
        try:
            with download_bar() as progress:
                checkpoint = sources.open_checkpoint(
                    source, registry, progress=progress, **model_options.keywords
                )
            summary = _summary(checkpoint, registry)
        except UnsupportedModel:
            if metadata or tensors:  # whoever adds the architecture starts from these
                revision = model_options.keywords.get("revision")
                untranslated = sources.open_untranslated(source, registry, revision=revision)
                _show({}, untranslated, metadata=metadata, tensors=tensors, as_json=as_json)
            raise
        _show(summary, checkpoint, metadata=metadata, tensors=tensors, as_json=as_json)

    return info


def _show(
    summary: dict[str, Any], checkpoint: Checkpoint, *, metadata: bool, tensors: bool, as_json: bool
) -> None:
    lists: dict[str, Any] = {}
    tables = [[[key.replace("_", " "), _cell(value)] for key, value in summary.items()]]
    if metadata:
        lists["metadata"] = {key: _brief(value) for key, value in checkpoint.metadata.items()}
        tables.append([[key, _shortened(value)] for key, value in lists["metadata"].items()])
    if tensors:
        lists["tensors"] = {
            name: {"type": tensor.type.name, "shape": tensor.shape, "bytes": tensor.nbytes}
            for name, tensor in checkpoint.tensors.items()
        }
        tables.append(
            [[name, *map(_cell, entry.values())] for name, entry in lists["tensors"].items()]
        )
    if as_json:
        print_json(summary | lists)
    else:
        print_line("\n".join(table(rows) for rows in tables if rows), end="")


def _summary(checkpoint: Checkpoint, registry: Registry) -> dict[str, Any]:
    _, outputs = sources.build_graph(checkpoint, registry)
    vocabulary = checkpoint.vocabulary
    tokenizer = None if vocabulary is None else sources.open_tokenizer(vocabulary, registry)
    tensors = checkpoint.tensors.values()
    listed = {
        "labels": outputs.classifier.labels if outputs.classifier else (),
        "prompt_names": outputs.sentences.prompts,
        "adapters": checkpoint.adapters,
    }
    return {
        "source": checkpoint.source,
        "architecture": checkpoint.architecture,
        "jobs": outputs.jobs,
        "context": outputs.context_length,
        "parameters": sum(math.prod(tensor.shape) for tensor in tensors),
        "weight_bytes": sum(tensor.nbytes for tensor in tensors),
        "weight_types": dict(collections.Counter(each.type.name for each in tensors).most_common()),
        "embedding_width": outputs.embedding_width,
        "pooling": outputs.states and outputs.pooling,
        "tokenizer_size": None if tokenizer is None else len(tokenizer),
        "has_chat_template": tokenizer is not None and bool(tokenizer.chat_template),
        "defaults": dict(outputs.defaults),
    } | {key: list(names) for key, names in listed.items() if names}


def _brief(value: Any) -> Any:
    """A vocabulary's lists are far too long to show."""
    if isinstance(value, str):
        return value
    if isinstance(value, Sequence | np.ndarray):
        too_long = len(value) > _LONGEST_LIST
        return f"({len(value):,} items)" if too_long else [_brief(item) for item in value]
    return value


def _shortened(value: Any) -> str:
    text = value if isinstance(value, str) else json_line(value)
    return text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}..."


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, dict):
        value = [f"{key}: {item}" for key, item in value.items()]
    if isinstance(value, list | tuple):
        value = ", ".join(map(str, value))
    return str(value or "none")
