"""Where `inferloom chat` puts a thought."""

import contextlib

import pytest

from inferloom_commands import _answers, _chat
from support import cli, replies
from support.replies import THINKING_TEMPLATE, model_with, script


@pytest.fixture
def chat(monkeypatch):
    """Runs the command on a model that says one thing, and records each prompt that it gets."""

    def run(template, said, *flags, **settings):
        with model_with(template) as model:
            stream, each, prompts = model.stream, model.chat_each, []

            def scripted(messages, **options):
                prompts.append(messages)
                return stream(messages, script=script(model, said), **options)

            model.stream = scripted
            model.chat_each = lambda *given, **options: each(
                *given, script=script(model, said), **options
            )
            for module in (_answers, _chat):
                monkeypatch.setattr(module, "load_model", lambda *_: contextlib.nullcontext(model))
            return cli.run("chat", "-m", "scripted", *flags, **settings), prompts

    return run


def test_a_think_thought_stays_in_the_answer_unless_it_is_asked_apart(chat):
    said = "<think>Hm.</think>\n4"
    assert chat(THINKING_TEMPLATE, said, "-p", "Go.")[0].out == said + "\n"

    apart = ("-p", "Go.", "--reasoning-format", "deepseek")
    outcome, _ = chat(THINKING_TEMPLATE, said, *apart)
    assert outcome.out == "4\n" and outcome.err.startswith("Hm.\n")
    (record,) = chat(THINKING_TEMPLATE, said, *apart, "--json")[0].records
    assert (record["reasoning"], record["text"]) == ("Hm.", "4")


@pytest.mark.reference
def test_gpt_oss_thinks_on_stderr_and_its_history_holds_no_channel_names(chat):
    said = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>4"
    outcome, prompts = chat(replies.GPT_OSS, said, stdin="One\nTwo\n")

    assert outcome.out == "4\n4\n" and outcome.err.count("Hm.\n") == 2
    assert prompts[1][1] == {"role": "assistant", "content": "4", "reasoning_content": "Hm."}
