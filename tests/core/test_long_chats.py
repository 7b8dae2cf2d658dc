"""Under real templates that drop earlier reasoning, a turn computes little but what is new."""

import contextlib
import random
from typing import NamedTuple

import pytest

import inferloom
from support import llama_cpp
from support.scripted import ScriptPlugin
from support.tiny_hybrids import HybridPlugin, tiny_hybrid
from support.tiny_models import byte_vocabulary

pytestmark = pytest.mark.reference

TURNS, SLACK = 20, 64


class Family(NamedTuple):
    layers: str
    template: str
    end_of_turn: str
    markers: list[str]
    reply: str


FAMILIES = {
    "hybrid": Family(
        layers="cdf",
        template="Qwen3.5-4B.jinja",
        end_of_turn="<|im_end|>",
        markers=["<think>", "</think>"],
        reply="{thought}\n</think>\n\n{answer}",
    ),
    "windowed": Family(
        layers="wfr",
        template="google-gemma-4-31B-it.jinja",
        end_of_turn="<turn|>",
        markers=["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>"],
        reply="<|channel>thought\n{thought}<channel|>{answer}",
    ),
}


def vocabulary_of(family):
    """Bytes, and as in the real vocabularies one token for each marker and each role."""
    template = (llama_cpp.source() / "models" / "templates" / family.template).read_text()
    keys = byte_vocabulary(chat_template=template)
    roles = ["system", "user", "assistant", "model"]
    keys["tokenizer.ggml.tokens"] += family.markers + roles
    keys["tokenizer.ggml.token_type"] += [3] * len(family.markers) + [4] * len(roles)
    keys["tokenizer.ggml.eos_token_id"] = keys["tokenizer.ggml.tokens"].index(family.end_of_turn)
    return keys


class Chat:
    def __init__(self, model, family, seed):
        self.model, self.family, self.draw = model, family, random.Random(seed)
        self.messages = [{"role": "system", "content": self.text(100)}]
        self.last_answer = self.messages[0]["content"]

    def text(self, longest):
        return "".join(self.draw.choices("abcdefgh", k=self.draw.randint(1, longest)))

    def turn(self, **options):
        """Return the completion, and by how much it stayed within what it may compute."""
        message, answer, thought = self.text(250), self.text(30), "THOUGHT" * 5
        reply = self.family.reply.format(thought=thought, answer=answer)
        script = self.model.tokenizer.encode(reply, parse_special=True)
        self.messages.append({"role": "user", "content": message})
        options |= {"template_variables": {"enable_thinking": True}, "max_tokens": len(script)}
        request = self.model.prepare(self.messages, script=script, logprobs=0, **options)
        assert "THOUGHT" not in self.model.tokenizer.decode(request.tokens)

        done = self.model.chat(request)

        allowed = len(message) + len(self.last_answer) + SLACK
        self.messages.append({"role": "assistant", "content": reply})
        self.last_answer, self.request = answer, request
        return done, allowed - (done.usage.prompt_tokens - done.usage.cached_tokens)

    def go_back_to(self, turn):
        del self.messages[2 * turn - 1 :]
        self.last_answer = self.messages[-1]["content"].rpartition(">")[2].strip()


@pytest.fixture(params=FAMILIES.values(), ids=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def start(family):
    sizes = {"window": 64, "context": 8192, "vocabulary": vocabulary_of(family)}
    checkpoint, plugins = tiny_hybrid(family.layers, **sizes), [HybridPlugin(), ScriptPlugin()]
    with contextlib.ExitStack() as models:
        yield lambda **settings: models.enter_context(
            inferloom.load(checkpoint, backend="cpu", threads=1, plugins=plugins, **settings)
        )


def test_four_chats_in_turn_and_an_edit_of_each(start, family):
    model = start()
    chats = [Chat(model, family, seed) for seed in range(4)]

    margins = [chat.turn()[1] for _ in range(TURNS) for chat in chats]
    for chat in chats:
        chat.go_back_to(10)
        done, margin = chat.turn()
        margins.append(margin)

    assert min(margins) >= 0
    assert done.usage.cached_tokens > 1000
    assert done == model.chat(chat.request, reuse_prefix=False)


def test_a_chat_goes_on_after_each_restart(start, family, tmp_path):
    chat, margins = Chat(None, family, seed=0), []
    for turn in range(7):
        with start(cache_dir=tmp_path) as chat.model:
            if turn == 6:
                chat.go_back_to(3)
            done, margin = chat.turn()
            margins.append(margin)
            assert done == chat.model.chat(chat.request, reuse_prefix=False)

    assert min(margins) >= 0


def test_a_chat_that_arrives_whole_can_be_edited_too(start, family):
    chat = Chat(start(), family, seed=0)
    for _ in range(TURNS):
        chat.turn()
    chat.model = model = start(step_tokens=256)

    length = chat.turn()[0].usage.prompt_tokens
    steps = model.stats.steps - len(chat.request._prepared.options["script"])
    chat.go_back_to(10)

    assert chat.turn()[1] >= -256
    assert steps <= 2 * length / 256
