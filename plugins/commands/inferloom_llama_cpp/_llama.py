"""The `Llama` class."""

import fnmatch
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

import inferloom
from inferloom import Request, sources
from inferloom.chat import Conversation
from inferloom.errors import InvalidInput
from inferloom.registry import discover
from inferloom_llama_cpp import _callbacks
from inferloom_llama_cpp._arguments import (
    ADAPTER,
    chosen,
    generation_options,
    lacking,
    load_keywords,
)
from inferloom_openai import Responder, piece, prepare_to_fit, response_schema

JsonObject = dict[str, Any]

_NO_SEED = (None, -1, 0xFFFFFFFF)
_POOLING = {-1: None, 0: "none", 1: "mean", 2: "cls", 3: "last"}


class Llama:
    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *,
        n_ctx: int = 512,
        seed: int = 0xFFFFFFFF,
        embedding: bool = False,
        pooling_type: int = -1,
        last_n_tokens_size: int = 64,
        **others: Any,
    ):
        self.model_path = os.fspath(model_path)
        keywords = load_keywords(others)
        self._adapter = ADAPTER if keywords["adapters"] else None
        self._pooling = chosen("pooling_type", pooling_type, _POOLING)
        self._last_n_tokens = last_n_tokens_size
        self.set_seed(seed)
        if not Path(self.model_path).exists():  # it must not pass for a hub id
            raise InvalidInput(f"Model path does not exist: {self.model_path}")
        registry = discover()
        checkpoint = sources.open_checkpoint(
            self.model_path, registry, overrides=keywords.pop("overrides")
        )
        self.metadata = {
            key: str(value).lower() if isinstance(value, bool) else str(value)
            for key, value in checkpoint.metadata.items()
            if isinstance(value, str | int | float)
        }
        graph, _ = sources.build_graph(checkpoint, registry)
        context = min(n_ctx, graph.table_rows(graph.positions) or n_ctx) or None
        self._model = inferloom.load(checkpoint, context=context, plugins=[_callbacks], **keywords)

    @classmethod
    def from_pretrained(
        cls,
        repo_id: str,
        filename: str,
        additional_files: Sequence[str] | None = None,
        local_dir: str | os.PathLike[str] | None = None,
        local_dir_use_symlinks: object = "auto",
        cache_dir: str | os.PathLike[str] | None = None,
        **keywords: Any,
    ) -> Self:
        """Each file's name may be a pattern that matches one file of the repository."""
        folders = {"local_dir": local_dir, "cache_dir": cache_dir}
        paths = [
            _download(repo_id, each, folders) for each in (filename, *(additional_files or ()))
        ]
        return cls(paths[0], **keywords)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(lacking(f"Llama.{name}"))

    def close(self) -> None:
        self._model.close()

    def reset(self) -> None:
        """There is nothing to forget: cached prefixes never change an answer."""

    def set_seed(self, seed: int) -> None:
        self._seeds = None if seed in _NO_SEED else random.Random(seed)

    def n_ctx(self) -> int:
        return self._model.info.context

    def n_embd(self) -> int:
        return self._model.info.embedding_width or 0

    def n_vocab(self) -> int:
        return self._model.info.vocabulary_size

    def token_bos(self) -> int:
        return -1 if (token := self._model.tokenizer.bos_token) is None else token

    def token_eos(self) -> int:
        return -1 if (token := self._model.tokenizer.eos_token) is None else token

    def token_nl(self) -> int:
        return self._model.tokenizer.encode_continuation("\n")[-1]

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        decoded = text.decode() if isinstance(text, bytes) else text
        return self._model.tokenizer.encode(decoded, add_special=add_bos, parse_special=special)

    def detokenize(
        self, tokens: Sequence[int], prev_tokens: Sequence[int] | None = None, special: bool = False
    ) -> bytes:
        tokenizer = self._model.tokenizer
        data = b"".join(piece(tokenizer, int(token), show_special=special) for token in tokens)
        return data.removeprefix(b" ") if len(tokens) and tokens[0] == tokenizer.bos_token else data

    def create_completion(
        self,
        prompt: str | Sequence[int],
        suffix: str | None = None,
        max_tokens: int | None = 16,
        temperature: float = 0.8,
        *,
        logprobs: int | None = None,
        echo: bool = False,
        stream: bool = False,
        seed: int | None = None,
        model: str | None = None,
        **sampling: Any,
    ) -> Any:
        options = self._options(sampling, max_tokens, temperature, seed) | {
            "suffix": suffix or None,
            "logprobs": logprobs,
            "prompt_logprobs": echo and logprobs is not None,
            "parse_special": True,
        }
        request = prepare_to_fit(
            self._model, prompt if len(prompt) or suffix else [self.token_bos()], options
        )
        prompts = [(prompt, request.tokens)]
        responder = Responder.for_prompts(
            self._model, model or self.model_path, prompts, options, echo=echo
        )
        return self._respond(request, responder, stream)

    __call__ = create_completion

    def create_chat_completion(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: Any = None,
        temperature: float = 0.2,
        stream: bool = False,
        seed: int | None = None,
        response_format: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
        model: str | None = None,
        logprobs: bool | None = None,
        top_logprobs: int | None = None,
        **sampling: Any,
    ) -> Any:
        options = self._options(sampling, max_tokens, temperature, seed) | {
            "tools": tools,
            "tool_choice": tool_choice or ("auto" if tools else None),
            "logprobs": (top_logprobs or 0) if logprobs else None,
            "reasoning_format": "none",
        }
        if (schema := response_schema(response_format)) is not None:
            options |= {"grammar": None, "json_schema": schema}
        request = prepare_to_fit(self._model, Conversation(messages), options)
        return self._respond(
            request, Responder.for_chat(self._model, model or self.model_path), stream
        )

    def embed(
        self,
        input: str | Sequence[str],
        normalize: bool = False,
        truncate: bool = True,
        return_count: bool = False,
    ) -> Any:
        model, texts = self._model, [input] if isinstance(input, str) else list(input)
        if self._pooling == "none":
            states = [
                model.token_states(text, truncate=truncate, adapter=self._adapter) for text in texts
            ]
            if normalize:
                states = [each / (each * each).sum(axis=1, keepdims=True) ** 0.5 for each in states]
            vectors = [each.tolist() for each in states]
        else:
            pooled = model.embed(
                texts,
                normalize=normalize,
                pooling=self._pooling,
                truncate=truncate,
                adapter=self._adapter,
            )
            vectors = pooled.tolist()
        found = vectors[0] if isinstance(input, str) else vectors
        if not return_count:
            return found
        return found, sum(len(model.tokenizer.encode_start(text, self.n_ctx())) for text in texts)

    def create_embedding(self, input: str | Sequence[str], model: str | None = None) -> JsonObject:
        vectors, count = self.embed([input] if isinstance(input, str) else input, return_count=True)
        return {
            "object": "list",
            "data": [
                {"object": "embedding", "embedding": vector, "index": index}
                for index, vector in enumerate(vectors)
            ],
            "model": model or self.model_path,
            "usage": {"prompt_tokens": count, "total_tokens": count},
        }

    def _options(
        self,
        sampling: Mapping[str, Any],
        max_tokens: int | None,
        temperature: float,
        seed: int | None,
    ) -> dict[str, Any]:
        if seed in _NO_SEED:
            seed = self._seeds.getrandbits(32) if self._seeds else None
        return generation_options(sampling) | {
            "max_tokens": max_tokens if max_tokens and max_tokens > 0 else None,
            "temperature": temperature,
            "seed": seed,
            "adapter": self._adapter,
            "repeat_last_n": self._last_n_tokens,
        }

    def _respond(
        self, request: Request, responder: Responder, stream: bool
    ) -> JsonObject | Iterator[JsonObject]:
        if stream:
            return self._events(request, responder)
        with self._model.stream(request) as chunks:
            for chunk in chunks:
                responder.add(chunk)
        return responder.whole()

    def _events(self, request: Request, responder: Responder) -> Iterator[JsonObject]:
        with self._model.stream(request) as chunks:
            for chunk in chunks:
                yield from responder.events(chunk)


def _download(repository: str, pattern: str, folders: Mapping[str, Any]) -> str:
    import huggingface_hub as hub

    is_name = not any(sign in pattern for sign in "*?[")  # then the cache may do without the hub
    listed = () if is_name else hub.HfApi().model_info(repository).siblings or ()
    names = [pattern] if is_name else [each.rfilename for each in listed]
    matches = names if is_name else fnmatch.filter(names, pattern)
    if len(matches) != 1:
        raise InvalidInput(
            f"{len(matches)} files of {repository} match {pattern!r}, but one must. "
            f"It has: {', '.join(matches or names)}."
        )
    path: str = hub.hf_hub_download(repository, matches[0], **folders)
    return path
