"""The samplers together, as `generate` runs them."""

import numpy as np
import pytest

import inferloom
from support import assets, llama_cpp
from support.samplers import KINDS, sampler, softmax
from support.tiny_models import tiny_llama

PROMPT = [1, 2, 3]


@pytest.fixture(scope="module")
def model():
    with inferloom.load(tiny_llama(), threads=1) as model:
        yield model


def first_tokens(model, **options):
    """The share of each token among 2,048 draws."""
    tokens = []
    for seed in range(16):
        done = model.generate(PROMPT, max_tokens=1, n=128, seed=seed, **options)
        tokens += [answer.tokens[0] for answer in (done, *done.alternatives)]
    return np.bincount(tokens, minlength=model.info.vocabulary_size) / len(tokens)


def assert_drawn_from(shares, expected):
    error = np.sqrt(expected * (1 - expected) / 2048)
    assert (np.abs(shares - expected) <= 4.5 * error).all()


def test_defaults_are_llama_cpps_and_leave_the_rest_off():
    assert sorted(KINDS, key=lambda name: KINDS[name].order) == [
        *(
            "logit_bias",
            "no_repeat_ngram",
            "min_tokens",
            "penalties",
            "dry",
            "top_n_sigma",
            "top_k",
            "tfs_z",
            "typ_p",
        ),
        *("top_p", "min_p", "xtc", "temperature", "mirostat"),
    ]
    on = [name for name in KINDS if sampler(name) is not None]
    assert on == ["top_k", "top_p", "min_p", "temperature"]


def test_default_draw_filters_first_and_then_applies_the_temperature(model):
    logits = model.logits(PROMPT)[-1]
    best = np.argsort(-logits)[:40]
    p = softmax(logits[best])
    kept = best[(np.cumsum(p) - p < 0.95) & (p >= 0.05 * p[0])]
    expected = np.zeros(len(logits))
    expected[kept] = softmax(logits[kept] / 0.8)

    assert_drawn_from(first_tokens(model), expected)


def test_samplers_sets_the_order(model):
    logits = model.logits(PROMPT)[-1]
    options = {"temperature": 3, "min_p": 0.3}
    for order, heat in ((["min_p", "temperature"], 1), (["temperature", "min_p"], 3)):
        kept = logits / heat >= logits.max() / heat + np.log(0.3)
        expected = softmax(np.where(kept, logits / 3, -np.inf))
        assert_drawn_from(first_tokens(model, samplers=order, **options), expected)


def test_min_keep_goes_with_any_filter(model):
    shares = first_tokens(model, samplers="min_p;temperature", min_p=1, min_keep=3, temperature=9)
    assert set(np.flatnonzero(shares)) == set(np.argsort(-model.logits(PROMPT)[-1])[:3])


def test_greedy_keeps_bias_and_penalties_but_no_filter(model):
    def greedy(**options):
        return model.generate(PROMPT, max_tokens=20, temperature=0, **options).tokens

    plain = greedy()
    assert greedy(typical_p=0.1, xtc_probability=1, xtc_threshold=0.01, mirostat=2) == plain
    assert plain[0] not in greedy(logit_bias={plain[0]: False})
    assert len(set(plain)) < 20 == len(set(greedy(presence_penalty=100, mirostat=1)))


def test_mirostat_replaces_the_filters(model):
    def tokens(**options):
        return model.generate(PROMPT, max_tokens=20, seed=1, **options).tokens

    assert tokens(mirostat=2, top_k=1) == tokens(mirostat=2) != tokens(top_k=1)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_banning_every_token_is_an_error(model):
    everything = dict.fromkeys(range(model.info.vocabulary_size), False)
    with pytest.raises(inferloom.InferloomError, match="No token is left"):
        model.generate(PROMPT, logit_bias=everything)


@pytest.mark.reference
@pytest.mark.parametrize(
    "options",
    [
        {"repeat_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.5},
        {"dry_multiplier": 2.0, "dry_allowed_length": 1},
    ],
    ids=["penalties", "dry"],
)
def test_greedy_text_under_penalties_is_llama_cpps(options):
    path = llama_cpp.gguf(assets.SMOLLM2)
    prompt = "She said: the cat sat on the mat and the cat sat on the mat and the cat"
    flags = [
        part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)
    ]
    quietly = ["-no-cnv", "--no-display-prompt", "--no-warmup", "-t", 1, "-c", 256]
    theirs = llama_cpp.run(
        "llama-completion", "-m", path, "-p", prompt, "-n", 12, "--temp", 0, *quietly, *flags
    )
    with inferloom.load(path, threads=1) as model:
        ours = model.generate(prompt, max_tokens=12, temperature=0, **options).text
    assert ours.strip() == theirs.stdout.strip()
    assert not ours.startswith(" sat on the mat and the cat sat")
