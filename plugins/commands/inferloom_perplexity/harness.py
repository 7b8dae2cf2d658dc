"""An adapter for EleutherAI's lm-evaluation-harness, which knows it as the model `inferloom`.

`python -m inferloom_perplexity.harness` is the harness's own command with that model added.
"""

import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

import inferloom
from inferloom import Model, sources
from inferloom.errors import ContextOverflow, InvalidInput, UnsupportedJob

__all__ = ["InferloomLM"]

# The harness's tasks are written for transformers, whose sampling has no such filters unless asked.
_PLAIN_SAMPLING = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}

_log = logging.getLogger("inferloom.harness")


@register_model("inferloom")
class InferloomLM(TemplateLM):  # type: ignore[misc]
    """`model` is a loaded model, or a source that is loaded with `load_options`."""

    def __init__(self, model: Model | sources.Source, **load_options: Any):
        super().__init__()
        if isinstance(model, Model) and load_options:
            raise InvalidInput(f"{next(iter(load_options))}= cannot change a loaded model.")
        self.model = model if isinstance(model, Model) else inferloom.load(model, **load_options)
        self.backend = "seq2seq" if self.model.info.is_encoder_decoder else "causal"
        self._has_warned_of_cuts = False

    @classmethod
    def create_from_arg_obj(cls, arg_dict: dict[str, Any], additional_config: Any = None) -> Self:
        """Leave out the harness's batch size and device, which is `cuda:0` on any machine."""
        return cls(**arg_dict)

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: Any = None) -> Any:
        return super().create_from_arg_string(arg_string)

    @property
    def eot_token_id(self) -> int | None:
        return self.model.tokenizer.eos_token

    @property
    def prefix_token_id(self) -> int:
        for token in (self.model.tokenizer.bos_token, self.eot_token_id):
            if token is not None:
                return token
        raise UnsupportedJob("This model has no BOS or EOS token to stand for an empty context.")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        tokenizer = self.model.tokenizer
        ids = tokenizer.encode(string, add_special=False)
        if add_special_tokens is False:
            return ids
        suffix = tokenizer.suffix_tokens if self.model.info.is_encoder_decoder else ()
        return [*tokenizer.prefix_tokens, *ids, *suffix]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        scores = self._scores((context, continuation) for _, context, continuation in requests)
        results = []
        for (key, _, _), score in zip(_shown(requests, disable_tqdm), scores, strict=True):
            self.cache_hook.add_partial("loglikelihood", key, score)
            results.append(score)
        return results

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        results = []
        for request in _shown(requests, disable_tqdm):
            ids = self.tok_encode(request.args[0])
            windows = get_rolling_token_windows(
                ids, self.prefix_token_id, self.model.info.context, context_len=1
            )
            scores = self._scores(map(make_disjoint_window, windows))
            results.append(sum(logprob for logprob, _ in scores))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, results[-1])
        return results

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        texts = self._generated(requests)
        results = []
        for request, text in zip(_shown(requests, disable_tqdm), texts, strict=True):
            self.cache_hook.add_partial("generate_until", request.args, text)
            results.append(text)
        return results

    def _scores(self, pairs: Iterable[tuple[list[int], list[int]]]) -> Iterator[tuple[float, bool]]:
        listed, to_run = itertools.tee(pairs)
        # The continuation's last token is only predicted, so it takes no place in the context.
        scores = self.model.score_each(
            (self._fitted(context, len(continuation) - 1), continuation)
            for context, continuation in to_run
            if continuation
        )
        for _, continuation in listed:
            score = next(scores) if continuation else None
            yield (0.0, True) if score is None else (score.logprob, score.is_greedy)

    def _generated(self, requests: Sequence[Any]) -> Iterator[str]:
        for settings, group in itertools.groupby(requests, lambda request: request.args[1]):
            options = _generation_options(settings)
            fitted = functools.partial(self._fitted, reserved=options["max_tokens"])
            prompts = (self.tok_encode(each.args[0]) or [self.prefix_token_id] for each in group)
            for done in self.model.generate_each(map(fitted, prompts), **options):
                yield done.text

    def _fitted(self, context: list[int], reserved: int) -> list[int]:
        """Drop the start of a context that is too long, as the harness's own models do."""
        limit = self.model.info.context
        room = limit if self.model.info.is_encoder_decoder else limit - reserved
        if room < 1:
            raise ContextOverflow(
                f"An answer alone fills the context of {limit:,}. Raise context=."
            )
        if len(context) > room and not self._has_warned_of_cuts:
            self._has_warned_of_cuts = True
            _log.warning("Prompts that exceed the context of %d lose their start.", limit)
        return context[-room:]


def _generation_options(settings: dict[str, Any]) -> dict[str, Any]:
    options = dict(normalize_gen_kwargs(settings))
    del options["do_sample"]
    options["stop"] = [stop for stop in options.pop("until") if stop] or None
    renamed = {
        "max_gen_toks": "max_tokens",
        "num_beams": "beams",
        "repetition_penalty": "repeat_penalty",
    }
    return _PLAIN_SAMPLING | {renamed.get(name, name): value for name, value in options.items()}


def _shown(requests: Sequence[Any], hidden: bool) -> Iterable[Any]:
    return tqdm(requests, desc="inferloom", disable=hidden or None)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
