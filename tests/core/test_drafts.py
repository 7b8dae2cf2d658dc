"""Drafters change how many steps an answer takes, and nothing else."""

import logging
from types import SimpleNamespace

import attrs
import pytest

import inferloom
from inferloom._drafts import pacing
from inferloom._drafts.model import DraftModel
from inferloom.drafts import Drafter, DrafterKind
from inferloom.errors import InvalidInput, PluginError
from support.tiny_hybrids import HybridPlugin, tiny_hybrid
from support.tiny_models import tiny_bert, tiny_gemma, tiny_llama, tiny_t5

PROMPTS = [[5 + (7 * place + start) % 90 for place in range(20 + 25 * start)] for start in range(3)]
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 50}
# Full attention, windows and recurrent state.
FAMILIES = {
    "llama": lambda: tiny_llama(vocabulary=True),
    "windows": tiny_gemma,
    "state": lambda: tiny_hybrid("cdf", context=256),
}


def answers(done):
    return [
        (answer.tokens, answer.logprobs) for each in done for answer in (each, *each.alternatives)
    ]


@pytest.fixture
def free_guesses(monkeypatch):
    """A tiny draft is no faster than a tiny model, so it would soon stop guessing."""
    monkeypatch.setattr(pacing.Costs, "least_chance", -1)


@pytest.fixture
def guessed(monkeypatch):
    """What draft models guess: each round as the text so far and its guesses, and who made them."""
    seen, guess = SimpleNamespace(rounds=[], drafters=set()), DraftModel.guess

    def recording(self, limits):
        guesses = guess(self, limits)
        seen.drafters.add(self)
        seen.rounds.extend((list(text.tokens), list(tokens)) for text, tokens in guesses.items())
        return guesses

    monkeypatch.setattr(DraftModel, "guess", recording)
    return seen


class Scripted(Drafter):
    def __init__(self, guess):
        self._guess = guess
        self.batches, self.texts, self.closed = [], set(), False

    def guess(self, limits):
        self.batches.append(len(limits))
        self.texts.update(limits)
        return {text: self._guess(text, limit) for text, limit in limits.items()}

    def forget(self, text):
        self.texts.remove(text)

    def close(self):
        self.closed = True

    @inferloom.hookimpl
    def inferloom_drafters(self):
        return [DrafterKind(name="scripted", create=lambda context: self)]


def load_with(drafter):
    return inferloom.load(tiny_llama(), draft="scripted", plugins=[drafter])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [
        GREEDY,
        {**GREEDY, "temperature": 0.3, "seed": 3, "n": 2, "logprobs": 2},
        {"regex": "[a-f]{9}, then [0-9]{12}", "temperature": 0, "max_tokens": 50},
    ],
    ids=["greedy", "sampled", "grammar"],
)
def test_a_draft_model_changes_no_answer(free_guesses, guessed, family, options):
    model = FAMILIES[family]()
    with inferloom.load(
        model, draft=model, draft_quantize="q4_0", backend="cpu", plugins=[HybridPlugin()]
    ) as drafted:
        plain = drafted.generate(PROMPTS, speculate=False, **options)
        assert answers(drafted.generate(PROMPTS, **options)) == answers(plain)
    assert any(guesses for _, guesses in guessed.rounds)


@pytest.mark.parametrize("family", FAMILIES)
def test_after_wrong_guesses_a_draft_model_goes_on_as_if_it_had_not_made_them(
    free_guesses, guessed, family
):
    heat = 20 if family == "windows" else 3  # a tied head is very sure of itself
    model = FAMILIES[family]()
    with inferloom.load(model, draft=model, backend="cpu", plugins=[HybridPlugin()]) as drafted:
        done = drafted.generate(
            PROMPTS, temperature=heat, min_p=0, top_p=1, seed=1, ignore_eos=True, max_tokens=50
        )
        texts = [prompt + each.tokens for prompt, each in zip(PROMPTS, done, strict=True)]
        wrong = 0
        for tokens, guesses in guessed.rounds:
            (whole,) = (text for text in texts if text[: len(tokens)] == tokens)
            wrong += whole[len(tokens) :][: len(guesses)] != guesses
            logits = drafted.logits(tokens + guesses)[len(tokens) - 1 : -1]
            assert guesses == logits.argmax(axis=1).tolist()
    assert wrong > 20
    # It never had to start a text again.
    assert guessed.drafters.pop()._runner.stats.preemptions == 0


def test_right_guesses_save_steps_and_are_asked_for_together():
    with inferloom.load(tiny_llama()) as model:
        expected = [each.tokens for each in model.generate(PROMPTS, **GREEDY)]
    by_length = {len(prompt): prompt + e for prompt, e in zip(PROMPTS, expected, strict=True)}
    oracle = Scripted(lambda text, limit: by_length[text.prompt_length][len(text.tokens) :][:limit])
    with load_with(oracle) as model:
        assert [each.tokens for each in model.generate(PROMPTS, **GREEDY)] == expected
        assert model.stats.steps < 15 and max(oracle.batches) == len(PROMPTS)
        model.generate(PROMPTS[0], speculate=False, **GREEDY)
        assert not oracle.texts and not oracle.closed
    assert oracle.closed


@pytest.mark.parametrize(
    ("guess", "message"),
    [
        (lambda text, limit: 1 / 0, "ZeroDivisionError"),
        (lambda text, limit: [1] * (limit + 1), "may give 7 ids"),
        (lambda text, limit: [-1], "from 0 to"),
        (lambda text, limit: [1.5], "TypeError"),
    ],
)
def test_a_faulty_drafter_fails_its_request_by_name(guess, message):
    with load_with(Scripted(guess)) as model:
        with pytest.raises(PluginError, match=f"'scripted' failed.*{message}"):
            model.generate(PROMPTS[0], **GREEDY)
        assert model.generate(PROMPTS[0], speculate=False, **GREEDY).tokens


def test_a_draft_model_that_fails_leaves_the_answer_whole(free_guesses, caplog):
    model = tiny_llama()
    norm = model.tensors["output_norm.weight"]
    broken = inferloom.Tensor.from_array(norm.name, norm.to_numpy() * float("nan"))
    with inferloom.load(model, draft=model.with_tensors({norm.name: broken})) as drafted:
        with caplog.at_level(logging.WARNING):
            tokens = drafted.generate(PROMPTS[0], **GREEDY).tokens
        assert tokens == drafted.generate(PROMPTS[0], speculate=False, **GREEDY).tokens
    assert caplog.text.count("draft model failed") == 1


def test_what_cannot_be_a_draft_is_refused():
    model = tiny_llama(vocabulary=True)
    keys = dict(model.vocabulary.metadata)
    tokens = keys["tokenizer.ggml.tokens"] = list(keys["tokenizer.ggml.tokens"])
    tokens[70], tokens[71] = tokens[71], tokens[70]
    respelled = attrs.evolve(model, vocabulary=attrs.evolve(model.vocabulary, metadata=keys))
    with pytest.raises(InvalidInput, match=r"another vocabulary.*its token 70 is"):
        inferloom.load(tiny_llama(vocabulary=True), draft=respelled)
    with pytest.raises(InvalidInput, match=r"another vocabulary.*99 tokens, not 101"):
        inferloom.load(tiny_llama(), draft=tiny_llama(vocabulary_size=99))
    for draft in (tiny_bert(), tiny_t5()):
        with pytest.raises(InvalidInput, match="no decoder-only model"):
            inferloom.load(tiny_llama(), draft=draft)
    with pytest.raises(InvalidInput, match="does not generate"):
        inferloom.load(tiny_bert(), draft=tiny_llama())
    with pytest.raises(InvalidInput, match="encoder-decoder takes no draft"):
        inferloom.load(tiny_t5(), draft=tiny_llama())
    with pytest.raises(InvalidInput, match="needs one as draft="):
        inferloom.load(tiny_llama(), draft_quantize="q4_0")


def test_guessing_pauses_ever_longer_while_it_fails_and_resumes_when_it_pays():
    costs = pacing.Costs()
    costs.note_step(0.010)
    costs.note_guess(0.002)
    pace, trials = pacing.Pace(costs, None), []
    for length in range(400):
        if pace.should_start(length):
            trials.append(length)
            pace.note([1], [2])
    assert len(trials) < 25 and trials[-3] - trials[-4] == 256
    assert not pace.should_go_on([0.99])
    pace.note([1] * 7, [1] * 7)
    assert pace.should_start(401)
    assert pace.should_go_on([0.9]) and not pace.should_go_on([0.1, 0.1])
