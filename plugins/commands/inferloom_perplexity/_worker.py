"""A model in a process of its own, to measure its peak memory and then free all of it.

The two sides exchange pickles over the worker's standard input and output. The worker answers
each request with any number of results and then None.

Neither `multiprocessing` nor `loky` will do: the first's spawn runs the caller's script again, and
fails if that has no main guard; the second's workers outlive a killed caller by 15 s or more.
"""

import contextlib
import logging
import logging.handlers
import os
import pickle
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any, Self

import attrs

import inferloom
from inferloom import InferloomError, Model
from inferloom.arrays import Floats
from inferloom.errors import BackendError, InvalidInput
from inferloom.results import Usage
from inferloom_command_kit import portable_plugins
from inferloom_perplexity._protocol import Chunk

_TIMED_ROUNDS = 3
_ENOUGH_SECONDS = 3.0
_DECODED_TOKENS = 32
# Ctrl-C is left to the caller, who then ends the worker.
_START = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = sys.argv[1:]
from {__name__} import serve
serve()
"""


@attrs.frozen(kw_only=True)
class Cost:
    """What a model takes to read a prompt and generate up to the end of the context."""

    backend: str
    weight_bytes: int
    peak_memory_bytes: int
    prompt_tokens_per_second: float
    decode_tokens_per_second: float


class Worker:
    def __init__(self, source: str, load_options: Mapping[str, Any]):
        self._source = source
        plugins = portable_plugins(load_options.get("plugins", ()))
        try:
            self._loading = pickle.dumps((source, {**load_options, "plugins": plugins}))
        except (AttributeError, TypeError, pickle.PicklingError) as error:
            raise InvalidInput(
                f"Each model runs in a process of its own, so give plugins as files ({error})."
            ) from None

    def __enter__(self) -> Self:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._send(self._loading)
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        with contextlib.suppress(OSError), self._process:
            pass

    def cost(self, chunk: Chunk) -> Cost:
        """Call this before other work, which would count in the peak memory."""
        costs: list[Cost] = list(self._ask(_measure_cost, chunk))
        return costs[0]

    def logit_slices(self, chunk: Chunk) -> Iterator[Floats]:
        return self._ask(_logit_slices, chunk)

    def _send(self, message: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `_receive` reports why it has ended
            self._process.stdin.write(message)
            self._process.stdin.flush()

    def _ask(self, job: Callable[[Model, Chunk], Iterable[Any]], chunk: Chunk) -> Iterator[Any]:
        assert self._process.stdout
        self._send(pickle.dumps((job, chunk)))
        while (answer := self._receive(self._process.stdout)) is not None:
            if isinstance(answer, InferloomError):
                raise answer
            if isinstance(answer, logging.LogRecord):
                if (logger := logging.getLogger(answer.name)).isEnabledFor(answer.levelno):
                    logger.handle(answer)
            else:
                yield answer

    def _receive(self, answers: IO[bytes]) -> Any:
        try:
            return pickle.load(answers)
        except (EOFError, pickle.UnpicklingError):
            raise BackendError(
                f"The process that ran {self._source} ended with the code {self._process.wait()}. "
                "A code of -9 usually means that memory ran out."
            ) from None


def _logit_slices(model: Model, chunk: Chunk) -> Iterator[Floats]:
    return model.logit_slices(chunk.ids[:-1], start=chunk.first_scored - 1)


def _measure_cost(model: Model, chunk: Chunk) -> Iterator[Cost]:
    context = model.info.context
    decoded = max(2, min(_DECODED_TOKENS, context // 2))
    prompt = chunk.ids[:-decoded]
    usages: list[Usage] = []
    while len(usages) < _TIMED_ROUNDS and sum(u.prompt_seconds for u in usages) < _ENOUGH_SECONDS:
        options = {"temperature": 0, "ignore_eos": True, "reuse_prefix": False}
        usages.append(model.generate(prompt, max_tokens=decoded, **options).usage)
    # The process's peak leaves out GPU memory, so count at least the weights and the KV cache.
    info = model.info
    least = info.weight_bytes + context * info.cache_bytes_per_token + info.cache_bytes_per_sequence
    yield Cost(
        backend=model.info.backend,
        weight_bytes=model.info.weight_bytes,
        peak_memory_bytes=max(_peak_memory(), least),
        prompt_tokens_per_second=len(prompt) / min(usage.prompt_seconds for usage in usages),
        decode_tokens_per_second=(decoded - 1) / min(usage.generation_seconds for usage in usages),
    )


def _peak_memory() -> int:
    # On Linux `ru_maxrss` inherits the parent's peak, so prefer VmHWM.
    with contextlib.suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return int(found[1]) * 1024
    if sys.platform == "win32":
        return 0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def serve() -> None:
    """The worker's side. It ends as soon as its input does, so it never outlives its caller."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a plugin prints must stay out of the answers
    requests: SimpleQueue[Any] = SimpleQueue()
    logs: SimpleQueue[logging.LogRecord] = SimpleQueue()
    logger = logging.getLogger("inferloom")
    logger.addHandler(logging.handlers.QueueHandler(logs))
    logger.setLevel(logging.INFO)

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        except EOFError:
            os._exit(0)
        except Exception as error:
            os.write(2, f"inferloom: a worker cannot read its request: {error}\n".encode())
            os._exit(1)

    def answer(value: object) -> None:
        while not logs.empty():
            pickle.dump(logs.get(), answers)
        pickle.dump(value, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()

    threading.Thread(target=listen, daemon=True).start()
    source, options = requests.get()
    with contextlib.suppress(BrokenPipeError):
        try:
            model = inferloom.load(source, **options)
            while True:
                job, chunk = requests.get()
                for result in job(model, chunk):
                    answer(result)
                answer(None)
        except InferloomError as error:
            answer(error)
    os._exit(1)
