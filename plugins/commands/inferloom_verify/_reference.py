"""Runs a model in transformers, in float32, and records every array that it computes."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from inferloom import Checkpoint
from inferloom.arrays import Floats
from inferloom.errors import InferloomError, install_hint
from inferloom.results import ModelInfo
from inferloom_verify._divergence import Observation
from inferloom_verify._rounding import round_like

try:
    import torch
    import transformers
except ImportError as error:
    raise InferloomError(f"Verifying needs {error.name}. {install_hint('verify')}") from None


def run(
    folder: Path, info: ModelInfo, inputs: Mapping[str, list[int]], checkpoint: Checkpoint
) -> tuple[Floats, list[Observation]]:
    """Return the logits, or an encoder's states, and the observations on the way to them."""
    model = _load(folder, info)
    if checkpoint.folder != folder:
        round_like(checkpoint, (weight.detach().numpy() for weight in model.parameters()))
    if getattr(model.config, "type_vocab_size", 0) < 2:  # RoBERTa has no second segment
        inputs = {name: ids for name, ids in inputs.items() if name != "token_type_ids"}
    recorder = _Recorder({len(ids) for ids in inputs.values()})
    for name, module in model.named_modules():
        module.register_forward_pre_hook(functools.partial(recorder.enter, name or "the model"))
        module.register_forward_hook(recorder.leave)
    with torch.no_grad(), recorder:
        output = model(**{name: torch.tensor([ids]) for name, ids in inputs.items()})
    final = output.logits if "logits" in output else output.last_hidden_state
    return final.reshape(-1, final.shape[-1]).numpy(), recorder.observations


def encoders(folder: Path) -> list[Callable[[str], list[int]]]:
    """Both of the reference's readings of a folder's tokenizer, which do not always agree."""
    classes: list[Any] = [transformers.AutoTokenizer]
    if (folder / "tokenizer.json").exists():
        classes.append(transformers.PreTrainedTokenizerFast)
    with _loading(folder):
        return [each.from_pretrained(folder).encode for each in classes]


def _load(folder: Path, info: ModelInfo) -> Any:
    kind: Any = transformers.AutoModel
    if info.is_encoder_decoder:
        kind = transformers.AutoModelForSeq2SeqLM
    elif "generate" in info.jobs:
        kind = transformers.AutoModelForCausalLM
    elif "rerank" in info.jobs:
        kind = transformers.AutoModelForSequenceClassification
    with _loading(folder):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if kind is transformers.AutoModel and hasattr(config, "num_decoder_layers"):
            kind = transformers.AutoModelForTextEncoding
        settings = {"dtype": torch.float32, "attn_implementation": "eager"}
        return kind.from_pretrained(folder, trust_remote_code=False, **settings).eval()


@contextlib.contextmanager
def _loading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise InferloomError(f"transformers cannot load {folder}: {error}") from error


class _Recorder(torch.overrides.TorchFunctionMode):
    """Knows the axis of tokens by its length, so those lengths must be unlike any other size."""

    def __init__(self, token_counts: Collection[int]):
        super().__init__()
        self.observations: list[Observation] = []
        self._token_counts = token_counts
        self._modules = ["the call"]

    def enter(self, name: str, *_: object) -> None:
        self._modules.append(name)

    def leave(self, *_: object) -> None:
        self._modules.pop()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, torch.Tensor) and each.dtype == torch.float32 and each.ndim > 1:
                self._observe(each.detach().numpy(), f"{func.__name__} in {self._modules[-1]}")
        return result

    def _observe(self, array: Floats, place: str) -> None:
        axis = next((i for i, size in enumerate(array.shape) if size in self._token_counts), None)
        if axis is not None:
            array = np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)
        elif array.shape[:-1] != (1,):
            return
        self.observations.append(Observation(place, np.sort(array, axis=1)))
