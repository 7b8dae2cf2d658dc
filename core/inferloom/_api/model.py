"""The public face of a loaded model. Any number of threads may use one at once."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypeVar, cast, overload

import numpy as np

from inferloom._api.streams import AsyncStream, Stream
from inferloom._engine import waiting
from inferloom._engine.engine import Engine
from inferloom._engine.task import Task
from inferloom._engine.waiting import Errors
from inferloom._graph.architecture import Pooling
from inferloom._jobs.classifying import Classified, Labeller
from inferloom._jobs.embedding import Embedder
from inferloom._jobs.generation import GenerationTask
from inferloom._jobs.generation_tasks import Prepared, check_samplers, generation_task
from inferloom._jobs.requests import Preparer, Request, Tools
from inferloom._jobs.reranking import Reranking
from inferloom._jobs.scoring import LogitSlices, Scoring
from inferloom._jobs.setup import Prompt, Setup, is_one_input
from inferloom._jobs.tagging import Tagger
from inferloom._options.option import Option, resolve
from inferloom.arrays import Floats
from inferloom.backend import Program
from inferloom.chat._messages import Messages
from inferloom.errors import InferloomError, InvalidInput
from inferloom.results import Completion, Entity, Label, ModelInfo, Ranked, Score, Stats
from inferloom.tokenizer import Tokenizer

if TYPE_CHECKING:
    from inferloom.chat import ChatTemplate

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

Streamed: TypeAlias = Prompt | Messages | Request | Sequence[Request]

_TEXTS_AHEAD = 256
_SCORES_AHEAD = 16
# Far more than the cores, since many only wait: for a turn to compile, or for another's grammar.
_PREPARING_THREADS = 64


class Model:
    """Made by `inferloom.load`. Close it, or use it in a `with` block."""

    def __init__(self, setup: Setup, engine: Engine):
        self._setup = setup
        self._engine = engine
        self._preparing = ThreadPoolExecutor(_PREPARING_THREADS, "inferloom-prepare")
        weakref.finalize(self, engine.close)

    def __repr__(self) -> str:
        info = self.info
        return f"<inferloom.Model {info.source!r}: {info.architecture} on {info.backend}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise InvalidInput("A model cannot be pickled or copied. Load it in the other process.")

    def close(self) -> None:
        """Fail whatever is still running, and free threads and memory."""
        self._engine.close()
        self._preparing.shutdown(wait=False)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._setup.tokenizer

    @property
    def chat_template(self) -> ChatTemplate | None:
        """The model's own template, or the one that it was loaded with."""
        setup = self._setup
        has_one = setup.found_tokenizer is not None and setup.own_template()
        return setup.prompter().template if has_one else None

    @property
    def closed(self) -> bool:
        return self._engine.closed

    @property
    def info(self) -> ModelInfo:
        return self._setup.info

    @property
    def stats(self) -> Stats:
        return self._engine.stats

    @property
    def program(self) -> Program:
        """For `profile` and `read_bandwidth`, and only while no other job is running."""
        return self._engine.program

    @property
    def options(self) -> Mapping[str, Option]:
        """The generation options that this model takes, plugins' included."""
        return self._setup.options

    @property
    def samplers(self) -> tuple[str, ...]:
        """The names that the option `samplers` takes."""
        return tuple(name for name, kind in self._setup.samplers.items() if kind.order >= 0)

    @property
    def defaults(self) -> Mapping[str, Any]:
        """The value of each option that is not given."""
        return resolve(self._setup.options, {}, self._setup.defaults)

    def prepare(
        self, prompt: Prompt | Messages | Request, *, tools: Tools = None, **options: Any
    ) -> Request:
        """Check and tokenize a prompt or a conversation once, to look at it before it runs."""
        prepared = Preparer(self._setup, options, tools).prompt_or_chat(prompt)
        check_samplers(prepared)
        return Request(prepared)

    def check_options(self, call: Literal["generate", "chat"], /, **options: Any) -> None:
        """Raise what would fail that call whatever its input, such as a grammar that is wrong."""
        if call not in ("generate", "chat"):
            raise InvalidInput(f"Options are checked for 'generate' or 'chat', not {call!r:.40}.")
        tools = options.pop("tools", None)
        Preparer(self._setup, options, tools).check_options(chat=call == "chat")

    @overload
    def generate(self, prompt: str | Iterable[int] | Request, **options: Any) -> Completion: ...
    @overload
    def generate(self, prompt: Iterable[Prompt | Request], **options: Any) -> list[Completion]: ...
    def generate(self, prompt: Any, **options: Any) -> Completion | list[Completion]:
        """Continue a text or a list of token ids. A list of prompts gives a list."""
        done = waiting.wait(self._engine, self._prompt_tasks(prompt, options))
        return done[0] if _is_one_prompt(prompt) else done

    def chat(
        self, messages: Messages | Request, *, tools: Tools = None, **options: Any
    ) -> Completion:
        """Answer a conversation, laid out by the model's chat template."""
        return self._run(generation_task(Preparer(self._setup, options, tools).chat(messages)))

    def chat_tokens(self, messages: Messages, *, tools: Tools = None, **options: Any) -> list[int]:
        """The prompt that `chat` would run."""
        return Preparer(self._setup, options, tools).chat_tokens(messages)

    def chat_text(self, messages: Messages, *, tools: Tools = None, **options: Any) -> str:
        """That prompt as text, to be looked at."""
        return Preparer(self._setup, options, tools).chat_text(messages)

    def stream(self, prompt: Streamed, *, tools: Tools = None, **options: Any) -> Stream:
        """Yield the answer to a prompt or a conversation in chunks, as it is made."""
        return Stream(self._engine, self._stream_tasks(prompt, tools, options), self)

    def generate_each(
        self, prompts: Iterable[Prompt | Request], *, errors: Errors = "raise", **options: Any
    ) -> Iterator[Completion]:
        """Read prompts lazily, run them in batches, and yield their answers in order."""
        preparer = Preparer(self._setup, options)
        preparer.check_options(chat=False)
        return self._completions(preparer.prompt, prompts, errors)

    def chat_each(
        self,
        conversations: Iterable[Messages | Request],
        *,
        errors: Errors = "raise",
        tools: Tools = None,
        **options: Any,
    ) -> Iterator[Completion]:
        preparer = Preparer(self._setup, options, tools)
        preparer.check_options(chat=True)
        return self._completions(preparer.chat, conversations, errors)

    def embed(
        self,
        texts: Prompt | Iterable[Prompt],
        *,
        normalize: bool | None = None,
        pooling: Pooling | None = None,
        truncate: bool = False,
        instruction: str | None = None,
        bidirectional: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        parse_special: bool = False,
        adapter: str | None = None,
    ) -> Floats:
        """Return `[texts, width]` for a list, or one vector for one text."""
        embedder = Embedder(
            self._setup,
            normalize=normalize,
            pooling=pooling,
            truncate=truncate,
            instruction=instruction,
            bidirectional=bidirectional,
            prompt=prompt,
            prompt_name=prompt_name,
            dimensions=dimensions,
            parse_special=parse_special,
            adapter=adapter,
        )
        vectors = waiting.wait(self._engine, _tasks(embedder.for_embedding, texts))
        return _stacked(vectors, texts, embedder.width)

    def embed_tokens(self, text: Prompt, **options: Any) -> list[int]:
        """The ids that `embed` would run, its prompt included. They can stand in for the text."""
        return Embedder(self._setup, **options).tokens(text)

    @overload
    def embed_each(
        self, texts: Iterable[Prompt], *, errors: Literal["raise"] = "raise", **options: Any
    ) -> Iterator[Floats]: ...
    @overload
    def embed_each(
        self, texts: Iterable[Prompt], *, errors: Errors, **options: Any
    ) -> Iterator[Floats | InferloomError]: ...
    def embed_each(
        self, texts: Iterable[Prompt], *, errors: Errors = "raise", **options: Any
    ) -> Iterator[Floats | InferloomError]:
        """A lazy `embed`, with its options. With `errors="return"` a failure is yielded."""
        make = Embedder(self._setup, **options).for_embedding
        return self._each(make, texts, _TEXTS_AHEAD, errors)

    def token_states(
        self, text: Prompt, *, truncate: bool = False, bidirectional: bool = False, **options: Any
    ) -> Floats:
        """Return the last layer's output, `[tokens, width]`. It takes `embed`'s prompts too."""
        if unused := sorted(options.keys() & {"normalize", "pooling", "dimensions"}):
            raise InvalidInput(f"{unused[0]}= is for pooled vectors, not for token states.")
        embedder = Embedder(self._setup, truncate=truncate, bidirectional=bidirectional, **options)
        return self._run(embedder.for_states(text))

    def rerank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False, **options: Any
    ) -> list[Ranked]:
        """Score each document against the query, best first. It takes `prompt` and `adapter`."""
        reranking = Reranking(self._setup, query, documents, truncate=truncate, **options)
        for tasks in reranking.rounds:
            waiting.wait(self._engine, tasks)
        return reranking.ranking()

    @overload
    def classify(self, texts: str, **options: Any) -> list[Label]: ...
    @overload
    def classify(self, texts: Iterable[Classified], **options: Any) -> list[list[Label]]: ...
    def classify(self, texts: Any, **options: Any) -> Any:
        """Give a text its labels, best first. A list of texts or of pairs gives a list."""
        done = waiting.wait(self._engine, _tasks(Labeller(self._setup, **options).task, texts))
        return done[0] if is_one_input(texts) else done

    def classify_each(
        self, texts: Iterable[Classified], *, errors: Errors = "raise", **options: Any
    ) -> Iterator[list[Label] | InferloomError]:
        return self._each(Labeller(self._setup, **options).task, texts, _TEXTS_AHEAD, errors)

    @overload
    def tag(self, texts: str, **options: Any) -> list[Entity]: ...
    @overload
    def tag(self, texts: Iterable[str], **options: Any) -> list[list[Entity]]: ...
    def tag(self, texts: Any, **options: Any) -> Any:
        """Find a text's entities, in order. A list of texts gives a list."""
        done = waiting.wait(self._engine, _tasks(Tagger(self._setup, **options).task, texts))
        return done[0] if is_one_input(texts) else done

    def tag_each(
        self, texts: Iterable[str], *, errors: Errors = "raise", **options: Any
    ) -> Iterator[list[Entity] | InferloomError]:
        return self._each(Tagger(self._setup, **options).task, texts, _TEXTS_AHEAD, errors)

    def logits(
        self, ids: Prompt, *, source: Prompt | None = None, adapter: str | None = None
    ) -> Floats:
        """Return `[tokens, vocabulary]`. `source` is an encoder-decoder's input."""
        task = LogitSlices(self._setup, ids, 0, source, adapter)
        logits = np.empty((task.row_count, self.info.vocabulary_size), np.float32)
        filled = 0
        for rows in self._slices(task):
            logits[filled : filled + len(rows)] = rows
            filled += len(rows)
        return logits

    def logit_slices(
        self,
        ids: Prompt,
        *,
        start: int = 0,
        source: Prompt | None = None,
        adapter: str | None = None,
    ) -> Iterator[Floats]:
        """Yield the rows of `logits` from `start` on, a bounded number at a time."""
        return self._slices(LogitSlices(self._setup, ids, start, source, adapter))

    def score(self, context: Prompt, continuation: Prompt, *, adapter: str | None = None) -> Score:
        """How likely `continuation` is after `context`, or as an encoder-decoder's answer to it."""
        self._setup.require("score")
        return self._run(Scoring(self._setup, context, continuation, adapter))

    def score_each(
        self, pairs: Iterable[tuple[Prompt, Prompt]], *, adapter: str | None = None
    ) -> Iterator[Score]:
        """A lazy, batched `score` over (context, continuation) pairs."""
        self._setup.require("score")
        make = functools.partial(self._scoring_task, adapter=adapter)
        return cast("Iterator[Score]", self._each(make, pairs, _SCORES_AHEAD, "raise"))

    async def agenerate(self, prompt: Any, **options: Any) -> Any:
        """`generate` for asyncio. Cancelling any of the asynchronous forms cancels its work."""
        done = await self._await(lambda: self._prompt_tasks(prompt, options))
        return done[0] if _is_one_prompt(prompt) else done

    async def achat(
        self, messages: Messages | Request, *, tools: Tools = None, **options: Any
    ) -> Completion:
        preparer = Preparer(self._setup, options, tools)
        return (await self._await(lambda: [generation_task(preparer.chat(messages))]))[0]

    async def astream(
        self, prompt: Streamed, *, tools: Tools = None, **options: Any
    ) -> AsyncStream:
        """Awaiting it checks the input and starts the work; iterate over what it returns."""
        tasks = await self._off_the_loop(lambda: self._stream_tasks(prompt, tools, options))
        return AsyncStream(self._engine, tasks, self)

    async def aembed(self, texts: Prompt | Iterable[Prompt], **options: Any) -> Floats:
        embedder = Embedder(self._setup, **options)
        vectors = await self._await(lambda: _tasks(embedder.for_embedding, texts))
        return _stacked(vectors, texts, embedder.width)

    async def arerank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False, **options: Any
    ) -> list[Ranked]:
        reranking = await self._off_the_loop(
            lambda: Reranking(self._setup, query, documents, truncate=truncate, **options)
        )
        for tasks in reranking.rounds:
            await waiting.wait_async(self._engine, tasks)
        return reranking.ranking()

    async def aclassify(self, texts: Any, **options: Any) -> Any:
        done = await self._await(lambda: _tasks(Labeller(self._setup, **options).task, texts))
        return done[0] if is_one_input(texts) else done

    async def atag(self, texts: Any, **options: Any) -> Any:
        done = await self._await(lambda: _tasks(Tagger(self._setup, **options).task, texts))
        return done[0] if is_one_input(texts) else done

    def _run(self, task: Task[Outcome]) -> Outcome:
        return waiting.wait(self._engine, [task])[0]

    async def _await(self, prepare: Callable[[], list[Task[Outcome]]]) -> list[Outcome]:
        return await waiting.wait_async(self._engine, await self._off_the_loop(prepare))

    async def _off_the_loop(self, prepare: Callable[[], Outcome]) -> Outcome:
        """Tokenizing and compiling would block the loop, or fill its executor, which is shared."""
        import asyncio

        self._engine.check_open()
        try:
            future = self._preparing.submit(contextvars.copy_context().run, prepare)
        except RuntimeError:
            self._engine.check_open()  # it was closed just now
            raise
        return await asyncio.wrap_future(future)

    def _each(
        self,
        make: Callable[[Item], Task[Outcome]],
        items: Iterable[Item],
        ahead: int,
        errors: Errors,
    ) -> Iterator[Outcome | InferloomError]:
        return waiting.each(self._engine, make, items, ahead=ahead, errors=errors, owner=self)

    def _completions(
        self, prepare: Callable[[Item], Prepared], items: Iterable[Item], errors: Errors
    ) -> Iterator[Completion]:
        ahead = 4 * self.info.parallel
        results = self._each(lambda item: generation_task(prepare(item)), items, ahead, errors)
        return _failures_as_completions(results)

    def _prompt_tasks(self, prompts: Any, options: Mapping[str, Any]) -> list[Task[Completion]]:
        preparer = Preparer(self._setup, options)
        if _is_one_prompt(prompts):
            return [generation_task(preparer.prompt(prompts))]
        return waiting.prepare_all(lambda each: generation_task(preparer.prompt(each)), prompts)

    def _stream_tasks(
        self, given: Any, tools: Tools, options: Mapping[str, Any]
    ) -> list[GenerationTask]:
        preparer = Preparer(self._setup, options, tools)
        inputs = given if _is_list_of_requests(given) else [given]
        return [generation_task(preparer.prompt_or_chat(each)) for each in inputs]

    def _slices(self, task: LogitSlices) -> Iterator[Floats]:
        with waiting.running(self._engine, [task]):
            yield from task.read(self._engine.wake)

    def _scoring_task(self, pair: tuple[Prompt, Prompt], adapter: str | None) -> Scoring:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InvalidInput(f"Expected a (context, continuation) pair, not {pair!r:.80}.")
        return Scoring(self._setup, *pair, adapter)


def _stacked(vectors: list[Floats], texts: object, width: int) -> Floats:
    if is_one_input(texts):
        return vectors[0]
    return np.array(vectors, np.float32).reshape(len(vectors), width)


def _is_list_of_requests(given: object) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], Request)


def _is_one_prompt(given: object) -> bool:
    return is_one_input(given) and not _is_list_of_requests(given)


def _tasks(make: Callable[[Any], Task[Outcome]], given: Any) -> list[Task[Outcome]]:
    return [make(given)] if is_one_input(given) else waiting.prepare_all(make, given)


def _failures_as_completions(results: Any) -> Iterator[Completion]:
    with contextlib.closing(results):
        for result in results:
            if isinstance(result, InferloomError):
                result = Completion(text="", tokens=[], finish_reason="error", error=result)
            yield result
