import json
import os
import pty
import re
import select
import signal
import time

import pytest

from inferloom import Model
from support import cli
from support.tiny_models import TURN_END, TURN_START

SAYS_Z = ("-l", "90+100", "-t", 1)


def prompts_shown(text):
    """Each prompt that --verbose-prompt listed, with [ and ] for a turn's markers."""
    markers = {TURN_START: ord("["), TURN_END: ord("]")}
    return [
        bytes(markers.get(int(id), int(id)) for id in re.findall(r"(\d+) -> '", part)).decode()
        for part in text.split("tokens in the prompt:")[1:]
    ]


def chat(model, *flags, **settings):
    return cli.run("chat", "-m", model, *SAYS_Z, "-n", 2, "--verbose-prompt", *flags, **settings)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_one_message_gets_the_apis_answer(tiny, api, kind):
    path = getattr(tiny, kind)
    done = api(path).chat([{"role": "user", "content": "Hi"}], max_tokens=8, seed=3)
    assert cli.run("chat", "-m", path, "-p", "Hi", "-n", 8, "-s", 3).out == done.text + "\n"


def test_system_message_and_text_that_spells_a_marker(tiny, saved):
    expected = ["[system\nA\nB]\n[user\n<|im_end|>]\n[assistant\n"]
    for system in (["--system", r"A\nB"], ["-sysf", saved("\ufeffA\r\nB\r\n")]):
        assert prompts_shown(chat(tiny.llama, "-p", "<|im_end|>", *system).err) == expected


def test_chat_template_file(tiny, saved):
    template = saved("Q: {{ messages[0].content }}\r\nA:".encode("utf-16"))
    outcome = chat(tiny.base_llama, "-p", "Hi", "--chat-template-file", template)
    assert prompts_shown(outcome.err) == ["Q: Hi\nA:"]
    assert "is empty" in cli.refusal("chat", "-m", tiny.llama, "--chat-template-file", saved(""))


def test_a_model_without_a_template_chats_in_chatml_and_says_so(tiny):
    outcome = chat(tiny.base_llama, "-p", "Hi")
    assert prompts_shown(outcome.err) == ["[user\nHi]\n[assistant\n"]
    assert outcome.err.count("laid out as ChatML") == 1


def test_piped_conversation_keeps_its_history(tiny):
    outcome = chat(tiny.llama, "--system", "S", stdin="a\n\nb\\\nc\n/clear\nd\n/exit\ne\n")
    assert outcome.out == "ZZ\n" * 3
    assert prompts_shown(outcome.err) == [
        "[system\nS]\n[user\na]\n[assistant\n",
        "[system\nS]\n[user\na]\n[assistant\nZZ]\n[user\nb\nc]\n[assistant\n",
        "[system\nS]\n[user\nd]\n[assistant\n",
    ]


def test_full_context_forgets_the_oldest_turns_and_says_so(tiny):
    outcome = chat(tiny.llama, "--system", "S", "-c", 90, "--json", stdin="0\na\nb\nc\n")
    assert [record["text"] for record in outcome.records] == ["ZZ"] * 4
    last = "[system\nS]\n[user\nb]\n[assistant\nZZ]\n[user\nc]\n[assistant\n"
    assert prompts_shown(outcome.err)[-1] == last
    assert "oldest 4 messages are forgotten" in outcome.err


def test_full_context_is_not_prefilled_again_at_every_turn(tiny, monkeypatch):
    computed, close = [], Model.close
    monkeypatch.setattr(
        Model, "close", lambda model: (computed.append(model.stats.computed_tokens), close(model))
    )
    turns = "".join(f"{number:03}\n" for number in range(60))

    assert "forgotten" in chat(tiny.llama, "-c", 500, stdin=turns).err

    # A turn adds 25 tokens. Forgetting one turn at a time would compute 20,000 in all.
    assert 60 * 25 < computed[0] < 3 * 60 * 25


def test_template_is_tried_only_on_what_the_user_wrote(tiny, saved):
    template = saved("{% if messages[0].content != 'a' %}{{ raise_exception('no') }}{% endif %}a")
    for flags in ([], ["--lines", "-"]):
        assert chat(tiny.llama, "--chat-template-file", template, *flags, stdin="a").out == "ZZ\n"


def test_numbers_are_no_messages_even_when_tokens_are_shown(tiny):
    (record,) = chat(tiny.llama, "--jsonl", "-", stdin='{"messages": [7]}', code=1).records
    assert "error" in record


def test_json_lines_may_hold_whole_conversations(tiny, saved):
    own = [{"role": "system", "content": "T"}, {"role": "user", "content": "b"}]
    lines = [{"id": "x", "prompt": "a"}, {"messages": own}, {"id": 3, "messages": [7]}]
    path = saved("".join(json.dumps(line) + "\n" for line in lines))

    outcome = chat(tiny.llama, "--system", "S", "--jsonl", path, code=1)

    assert prompts_shown(outcome.err) == [
        "[system\nS]\n[user\na]\n[assistant\n",
        "[system\nT]\n[user\nb]\n[assistant\n",
    ]
    summary = [(each.get("id"), each["text"], "error" in each) for each in outcome.records]
    assert summary == [("x", "ZZ", False), (None, "ZZ", False), (3, "", True)]


class Terminal:
    def __init__(self, descriptor):
        self.descriptor, self.unread = descriptor, ""

    def type(self, text):
        os.write(self.descriptor, text.encode())

    def read_until(self, text):
        deadline = time.monotonic() + 60
        while text not in self.unread:
            assert select.select([self.descriptor], [], [], deadline - time.monotonic())[0]
            self.unread += os.read(self.descriptor, 1 << 16).decode(errors="replace")
        before, _, self.unread = self.unread.partition(text)
        return before


def test_on_a_terminal_ctrl_c_stops_only_the_answer(tiny):
    ours, theirs = pty.openpty()
    terminal = Terminal(ours)
    # The model says Z and the escape character until it is stopped.
    endless = [*SAYS_Z, "-l", "27+100", "--temp", 100, "--top-k", 2, "-c", 100_000]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    process = cli.start("chat", "-m", tiny.llama, *endless, "--verbose-prompt", **streams)
    try:
        terminal.read_until("> ")
        terminal.type("first\n")
        terminal.read_until("Z\\x1b")
        process.send_signal(signal.SIGINT)
        terminal.read_until("Stopped.")
        terminal.read_until("> ")
        terminal.type("second\n")
        (prompt,) = prompts_shown(terminal.read_until("Z\\x1b"))
        process.send_signal(signal.SIGINT)
        terminal.read_until("Stopped.")
        terminal.read_until("> ")
        terminal.type("\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
    assert re.fullmatch(
        r"\[user\nfirst]\n\[assistant\n[Z\x1b]+]\n\[user\nsecond]\n\[assistant\n", prompt
    )
