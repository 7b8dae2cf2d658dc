"""Multi-token prediction heads guess what transformers' layers guess, and change no answer."""

import functools

import numpy as np
import pytest

import inferloom
from inferloom._drafts import pacing
from inferloom._drafts.prediction_head import HeadDrafter
from inferloom.errors import InvalidInput
from support import hybrids, latent_models, llama_cpp
from support.references import ALL_BACKENDS, load_exact
from support.tiny_models import tiny_llama

pytestmark = pytest.mark.reference

FAMILIES = {"qwen3.5": hybrids, "qwen3-next": hybrids, "glm": latent_models}
PROMPTS = [[5 + (7 * place + start) % 90 for place in range(20 + 21 * start)] for start in range(3)]
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 16}
QWEN_PARTS = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(variant):
        FAMILIES[variant].save(variant, folder := tmp_path_factory.mktemp("model"))
        return folder

    return save


@pytest.fixture
def rounds(monkeypatch):
    """Each text that the head was asked about, with its guesses. It makes all that it may."""
    asked, guess = [], HeadDrafter.guess

    def recording(self, limits):
        guesses = guess(self, limits)
        asked.extend((list(text.tokens), list(tokens)) for text, tokens in guesses.items())
        return guesses

    monkeypatch.setattr(pacing.Costs, "least_chance", -1)
    monkeypatch.setattr(HeadDrafter, "guess", recording)
    return asked


def reference_guesser(folder):
    """transformers' `MtpLayer`. In these folders the head's block is a copy of layer 1."""
    import torch
    import transformers
    from safetensors.torch import load_file
    from transformers.modeling_layers import MtpLayer

    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager"
    )
    body, arrays = model.model, load_file(folder / "model.safetensors")
    if not any(name.endswith("lm_head.weight") for name in arrays):
        model.lm_head.weight = body.embed_tokens.weight
    head = MtpLayer(model.config, type(body.layers[1]), type(body.norm), 1)
    head.mtp_block = body.layers[1]
    names = {part: f"model.layers.2.{part}" for part in QWEN_PARTS}
    names["post_norm"] = "model.layers.2.shared_head.norm"
    if "mtp.fc.weight" in arrays:
        names = {part: f"mtp.{name}" for part, name in (QWEN_PARTS | {"post_norm": "norm"}).items()}
    for part, name in names.items():
        getattr(head, part).weight.data = arrays[f"{name}.weight"]

    @torch.no_grad()
    def guess(tokens, count):
        states = body(torch.tensor([tokens[:-1]])).last_hidden_state
        earlier, guesses = torch.cat([torch.zeros_like(states[:, :1]), states], 1), []
        for length in range(len(tokens), len(tokens) + count):
            embedded = body.embed_tokens(torch.tensor([tokens + guesses]))
            positions = torch.arange(length)[None]
            mask = torch.full((length, length), -torch.inf).triu(1)[None, None]
            axes = positions.expand(3, 1, -1) if "3_5" in model.config.model_type else positions
            own = head(embedded, earlier, body.rotary_emb(embedded, axes), mask, positions, None)
            guesses.append(int(model.lm_head(own[0, -1]).argmax()))
            earlier = torch.cat([earlier, own[:, -1:]], 1)
        return guesses

    return guess


def assert_guesses_match(source, backend, expected, rounds, prompts=PROMPTS):
    rounds.clear()
    with load_exact(source, backend, draft="mtp", step_tokens=37) as model:
        model.generate(prompts, **GREEDY)
    assert len(rounds) > 10 * len(prompts) and max(len(guesses) for _, guesses in rounds) >= 4
    for tokens, guesses in rounds:
        assert guesses and guesses == expected(tuple(tokens), len(guesses))


@pytest.mark.parametrize("variant", FAMILIES)
def test_guesses_match_transformers_from_a_folder_and_from_llama_cpps_file(
    variant, saved, rounds, gpu
):
    folder = saved(variant)
    guess = reference_guesser(folder)
    expected = functools.cache(lambda tokens, count: guess(list(tokens), count))
    for backend in ALL_BACKENDS:
        assert_guesses_match(
            folder, backend, expected, rounds, PROMPTS[: 3 - 2 * (backend == "cuda")]
        )
    paths = llama_cpp.convert_tiny({variant: folder})
    assert_guesses_match(paths[variant], "cpu", expected, rounds)


@pytest.mark.parametrize("variant", ["qwen3.5", "glm"])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7, "seed": 3, "n": 2, "logprobs": 2, "ignore_eos": True},
        {"regex": "[a-f]{9}, then [0-9]{12}", "temperature": 0},
    ],
    ids=["sampled", "grammar"],
)
@pytest.mark.parametrize("cache_tokens", [None, 160])
def test_a_head_changes_no_answer(variant, options, cache_tokens, saved, rounds):
    def answers(**settings):
        with inferloom.load(saved(variant), backend="cpu", context=128, **settings) as model:
            done = [*model.generate(PROMPTS, max_tokens=40, **options)]
            done += model.generate(PROMPTS, max_tokens=40, **options)  # from cached prefixes
        return [(one.tokens, one.logprobs) for each in done for one in (each, *each.alternatives)]

    assert answers(draft="mtp", cache_tokens=cache_tokens) == answers()
    assert sum(len(guesses) for _, guesses in rounds) > 100


@pytest.mark.parametrize("variant", ["qwen3.5", "glm"])
def test_right_guesses_save_steps_and_later_ones_still_match(variant, saved, rounds):
    """A sampler makes four tokens in five the ones that the head would guess first."""
    folder = saved(variant)
    guess = reference_guesser(folder)

    class Agreeing(inferloom.Sampler):
        greedy = True

        def __init__(self, prompt):
            self.tokens = list(prompt)

        def apply(self, logits):
            if len(self.tokens) % 5:
                logits.keep(np.array(guess(self.tokens, 1)))

        def accept(self, token):
            self.tokens.append(token)

    class Plugin:
        @inferloom.hookimpl
        def inferloom_samplers(self):
            create = lambda options, context: Agreeing(context.prompt)  # noqa: E731
            return [inferloom.SamplerKind(name="agreeing", options=(), create=create, order=-1)]

    with load_exact(folder, "cpu", draft="mtp", plugins=[Plugin()]) as model:
        done = model.generate(PROMPTS[0], max_tokens=60, ignore_eos=True)
        assert len(done.tokens) == 60 and model.stats.steps < 45
    for tokens, guesses in rounds:
        assert guesses[:2] == guess(tokens, len(guesses[:2]))


def test_a_model_without_a_head_says_so():
    with pytest.raises(InvalidInput, match="has no multi-token prediction head"):
        inferloom.load(tiny_llama(), draft="mtp")
