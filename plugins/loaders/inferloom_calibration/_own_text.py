"""Has a model write its own calibration text, from varied openings and a fixed seed."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import inferloom
from inferloom import Checkpoint, Model
from inferloom.arrays import Ints
from inferloom.loader import Progress
from inferloom.results import Completion
from inferloom_calibration._running import Host
from inferloom_calibration._windows import cut

_OPENINGS = (
    "The city was founded in",
    "import os\nimport sys\n",
    "Die Geschichte der Stadt beginnt",
    "She opened the letter and",
    "#include <stdio.h>\n",
    "In the 1970s, researchers found that",
    "La semaine dernière, le gouvernement",
    "class Cache:\n    def __init__(self",
    "The match ended in a draw after",
    "Theorem. Let f be a continuous function",
    "El agua es un recurso que",
    "function render(items) {\n",
    "Shares fell on Tuesday after",
    "人工智能的发展",
    "The album was released in 2004 and",
    "def parse(path):\n",
    "The patient presented with",
    '{\n  "name":',
    "Москва — это город, который",
    "During the war, the ship",
    "SELECT customers.name,",
    "# Installation\n\n",
    "東京は日本の",
    "The court held that",
)
_QUESTIONS = (
    "Explain how a refrigerator works.",
    "Write a Python script that renames the files in a folder by date.",
    "A train covers 180 km in 2.5 hours. How long does it take for 450 km? Show your steps.",
    "Wie funktioniert eine Wärmepumpe?",
    "I keep putting off my work. What can I do?",
    "Write a short story about a lighthouse keeper.",
    "¿Qué debería visitar en México?",
    "Compare three ways to store energy, in a table.",
)
_MOST_ANSWER_TOKENS = 256
_SETTINGS: dict[str, Any] = {"temperature": 1.0, "top_k": 200, "top_p": 1.0, "min_p": 0.0}


def own_windows(
    checkpoint: Checkpoint, host: Host, length: int, wanted: int, progress: Progress
) -> Ints:
    settings: dict[str, Any] = {"backend": host.backend, "threads": host.threads, "context": length}
    is_quantized = any(tensor.type.block_size > 1 for tensor in checkpoint.tensors.values())
    quantize = None if is_quantized else "Q8_0"  # quantizing again would be warned of
    plugins = host.registry.extras
    with inferloom.load(checkpoint, quantize=quantize, plugins=plugins, **settings) as model:
        tokenizer, ids = model.tokenizer, list[int]()
        count = -(-wanted // length)
        ending = [] if tokenizer.eos_token is None else [tokenizer.eos_token]
        for prompt, answer in _texts(model, count * length):
            ids += [*prompt, *answer.tokens, *(ending if answer.finish_reason == "stop" else [])]
            progress("Writing a text", min(len(ids), count * length), count * length)
            if len(ids) >= count * length:
                break
    return cut(ids, tokenizer, length)[:count]


def _texts(model: Model, wanted: int) -> Iterator[tuple[list[int], Completion]]:
    """In rounds, each of about as many texts as are still needed."""
    context = model.info.context
    prompts = itertools.cycle([prompt[: context // 2] for prompt in _prompts(model)])
    most = min(_MOST_ANSWER_TOKENS, context // 2)
    seeds = itertools.count()
    while True:
        batch = list(itertools.islice(prompts, max(8, min(64, wanted // most))))
        requests = [
            model.prepare(each, max_tokens=most, seed=next(seeds), **_SETTINGS) for each in batch
        ]
        for prompt, answer in zip(batch, model.generate_each(requests), strict=True):
            wanted -= len(prompt) + len(answer.tokens)
            yield prompt, answer


def _prompts(model: Model) -> list[list[int]]:
    prompts = [model.tokenizer.encode(opening) for opening in _OPENINGS]
    if model.tokenizer.chat_template:
        for place, question in zip(range(0, 4 * len(_QUESTIONS), 4), _QUESTIONS, strict=True):
            with contextlib.suppress(inferloom.InferloomError):  # such as too small a context
                prompts.insert(
                    place, list(model.prepare([{"role": "user", "content": question}]).tokens)
                )
    return prompts
