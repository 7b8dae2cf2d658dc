"""Runs a model in transformers, in float32, and records the arrays that it computes."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from inferloom import Checkpoint
from inferloom.arrays import Floats
from inferloom.errors import InferloomError, install_hint
from inferloom_verify._divergence import Observation, most_rounding
from inferloom_verify._rounding import round_like
from inferloom_verify._samples import SHORT_LENGTH, Kind, compared_rows
from inferloom_verify._taps import Choice

try:
    import torch
    import transformers
    from transformers.utils.quantization_config import Mxfp4Config

    from inferloom_verify._near_ties import TieBreaker
except ImportError as error:
    raise InferloomError(f"Verifying needs {error.name}. {install_hint('verify')}") from None

_PREFILL_STEP = 256
_AUTO_CLASSES = {
    "encoder-decoder": "AutoModelForSeq2SeqLM",
    "decoder": "AutoModelForCausalLM",
    "reranker": "AutoModelForSequenceClassification",
    "classifier": "AutoModelForSequenceClassification",
    "last-token classifier": "AutoModelForSequenceClassification",
    "tagger": "AutoModelForTokenClassification",
    "encoder": "AutoModel",
}
# What transformers' text models call a window. Some count one side of a token and some both, but
# none sees further than its setting and the token itself.
_WINDOW_SETTINGS = (
    "attention_chunk_size",
    "attention_window",
    "attention_window_size",
    "local_attention",
    "local_radius",
    "sliding_window",
    "sliding_window_size",
    "window_size",
)


@attrs.frozen(kw_only=True, eq=False)
class Trace:
    output: Floats
    observations: list[Observation]

    mask_windows: set[int]
    """The windows of its attention masks, counted as `Attention.window` is."""

    near_ties: int
    """How often a router was brought to follow the model's choice."""


class Reference:
    def __init__(self, folder: Path, kind: Kind, checkpoint: Checkpoint):
        self._kind = kind
        self._model = _load(folder, kind)
        if checkpoint.folder != folder:
            round_like(checkpoint, (weight.detach().numpy() for weight in self._model.parameters()))

    def window_settings(self) -> list[int]:
        config = self._model.config.get_text_config()
        settings = (getattr(config, name, None) for name in _WINDOW_SETTINGS)
        values = (value for setting in settings for value in np.ravel(setting or 0).tolist())
        return [value for value in values if type(value) is int and value > 0]

    def run(
        self, inputs: Mapping[str, list[int]], widths: Collection[int], choices: Sequence[Choice]
    ) -> Trace:
        """Run a sample's inputs, and observe the arrays that have one of `widths`.

        Near ties in a router go the way of the model's `choices`.
        """
        ties = TieBreaker(choices, most_rounding(max(map(len, inputs.values()))))
        if getattr(self._model.config, "type_vocab_size", 0) < 2:  # RoBERTa has no second segment
            inputs = {name: ids for name, ids in inputs.items() if name != "token_type_ids"}
        with torch.no_grad(), ties:
            cached = {}
            if self._kind == "decoder" and (earlier := inputs["input_ids"][:-SHORT_LENGTH]):
                cached = self._prefill(earlier, ties)
                inputs = {"input_ids": inputs["input_ids"][-SHORT_LENGTH:]}
            lengths = {len(ids) for ids in inputs.values()}
            used = {choice.ids.shape[1] for choice in choices}
            observer = _Observer(lengths, compared_rows(self._kind), widths, used)
            ties.expect(len(inputs["input_ids"]), 0)
            # Only this form keeps the experts' products in the order of the tokens.
            self._multiply_experts("batched_mm" if choices else "eager")
            tensors = {name: torch.tensor([ids]) for name, ids in inputs.items()}
            with observer.watching(self._model):
                output = self._model(**tensors, **cached)
        final = output.logits if "logits" in output else output.last_hidden_state
        return Trace(
            output=final.reshape(-1, final.shape[-1]).numpy(),
            observations=observer.observations,
            mask_windows=observer.mask_windows,
            near_ties=ties.near_ties,
        )

    def _prefill(self, ids: list[int], ties: TieBreaker) -> dict[str, Any]:
        """Fill a KV cache, and return the arguments that continue from it.

        It runs in steps and without logits, so that memory stays small.
        """
        # transformers renamed this argument during version 5.
        parameters = inspect.signature(self._model.forward).parameters
        name = "cache" if "cache" in parameters else "past_key_values"
        cached: dict[str, Any] = {"use_cache": True}
        self._multiply_experts("eager")  # which copies no matrices
        later_tokens = len(ids) + SHORT_LENGTH
        for step in torch.split(torch.tensor([ids]), _PREFILL_STEP, dim=1):
            later_tokens -= step.numel()
            ties.expect(step.numel(), later_tokens)
            cached[name] = self._model.base_model(input_ids=step, **cached)[name]
        return cached

    def _multiply_experts(self, form: str) -> None:
        with contextlib.suppress(ValueError):  # a model that has only one form refuses
            self._model.set_experts_implementation(form)


def tokenizers(folder: Path) -> list[Callable[[str], list[int]]]:
    """`encode` of both of transformers' readings of a tokenizer, which do not always agree."""
    classes: list[Any] = [transformers.AutoTokenizer]
    if (folder / "tokenizer.json").exists():
        classes.append(transformers.PreTrainedTokenizerFast)
    with _loading(folder):
        return [each.from_pretrained(folder).encode for each in classes]


def _load(folder: Path, kind: Kind) -> Any:
    with _loading(folder):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        auto_class: Any = getattr(transformers, _AUTO_CLASSES[kind])
        if kind == "encoder" and hasattr(config, "num_decoder_layers"):  # T5's encoder alone
            auto_class = transformers.AutoModelForTextEncoding
        elif kind == "decoder" and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            auto_class = transformers.AutoModelForImageTextToText
        settings: dict[str, Any] = {"dtype": torch.float32, "attn_implementation": "eager"}
        if getattr(config, "quantization_config", None):  # the loader admits only MXFP4
            settings["quantization_config"] = Mxfp4Config(dequantize=True)
        model = auto_class.from_pretrained(folder, trust_remote_code=False, **settings)
        return model.float().eval()  # MXFP4 is unpacked to BF16, whatever the dtype


@contextlib.contextmanager
def _loading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise InferloomError(f"transformers cannot load {folder}: {error}") from error


class _Observer(torch.overrides.TorchFunctionMode):
    """Sees every call to Torch. An array's token axis is its first that has one of `lengths`.

    In a mixture whose tokens have `used` experts, an array may have a row for each of those.
    """

    def __init__(
        self,
        lengths: Collection[int],
        kept_rows: slice,
        widths: Collection[int],
        used: Collection[int],
    ):
        super().__init__()
        self.observations: list[Observation] = []
        self.mask_windows: set[int] = set()
        self._lengths = lengths
        self._kept_rows = kept_rows
        self._widths = widths
        self._used = used
        self._modules = ["the call"]

    @contextlib.contextmanager
    def watching(self, model: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, module in model.named_modules():
                enter = functools.partial(self._enter_module, name or "the model")
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._leave_module))
            stack.enter_context(self)
            yield

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        for each in result if isinstance(result, tuple | list) else [result]:
            is_choice = func in (torch.topk, torch.Tensor.topk) and each is result.indices
            if (_is_float32(each) or is_choice) and each.ndim > 1:
                array = each.detach().float().numpy()
                self._observe(array, f"{func.__name__} in {self._modules[-1]}")
        return result

    def _enter_module(self, name: str, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._modules.append(name)
        mask: Any = kwargs.get("attention_mask")
        if _is_float32(mask) and mask.ndim == 4:
            # No key comes after the last token, so only a window hides any from it.
            visible = mask.numpy()[0, 0, -1] > np.finfo(np.float32).min
            if not visible.all():
                self.mask_windows.add(int(visible.sum()))

    def _leave_module(self, *_: object) -> None:
        self._modules.pop()

    def _observe(self, array: Floats, place: str) -> None:
        for length in self._lengths:
            if any(len(array) == length * used for used in self._used):
                array = array.reshape(length, -1)
        axis = next((i for i, size in enumerate(array.shape) if size in self._lengths), None)
        if axis is not None:
            array = np.moveaxis(array, axis, 0)[self._kept_rows]
        elif array.shape[:-1] != (1,):  # a pooled row has no token axis
            return
        if array[0].size in self._widths:
            rows = np.sort(array.reshape(len(array), -1), axis=1)
            self.observations.append(Observation(place, rows))


def _is_float32(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32
