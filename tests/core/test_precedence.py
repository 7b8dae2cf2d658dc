"""An outside plugin wins over a built-in, and one that is given over one that is installed."""

import json

import attrs
import numpy as np
import pytest

import inferloom
from inferloom import Architecture, Option, Sampler, SamplerKind, TokenizerKind
from inferloom.errors import PluginError
from inferloom.registry import discover
from inferloom.sources import open_checkpoint
from support.tiny_models import tiny_llama

LLAMA = discover().architectures["llama"]
CLAIMS_LLAMA = """
import inferloom

@inferloom.hookimpl
def inferloom_architectures():
    return [inferloom.Architecture(name="llama", build=None)]
"""


def plugin(hook, *records):
    return type("Mine", (), {f"inferloom_{hook}": inferloom.hookimpl(lambda self: records)})()


def short_llama(name="llama", **changes):
    def build(g, w, c):
        return attrs.evolve(LLAMA.build(g, w, c), context_length=7)

    return attrs.evolve(LLAMA, name=name, build=build, **changes)


def test_an_outside_architecture_replaces_the_built_in_of_its_name():
    with inferloom.load(tiny_llama(), plugins=[plugin("architectures", short_llama())]) as model:
        assert model.info.context == 7


def test_a_name_that_equals_claim_fails_only_when_it_is_used():
    def rivals(name):
        return [plugin("architectures", short_llama(name)) for _ in range(2)]

    inferloom.load(tiny_llama(), plugins=rivals("bert")).close()
    with pytest.raises(PluginError, match=r"'llama' is claimed by Mine .* and Mine"):
        inferloom.load(tiny_llama(), plugins=rivals("llama"))


@pytest.mark.parametrize(
    "config",
    [{"model_type": "llama"}, {"model_type": "bert", "position_embedding_type": "alibi"}],
    ids=["listed by a built-in", "recognized by a built-in"],
)
def test_a_folder_goes_to_an_outside_architecture_of_another_name(config, tmp_path):
    mine = Architecture(
        name="mine",
        build=None,
        model_types=(config["model_type"],),
        from_huggingface=lambda checkpoint: checkpoint.translate("mine", settings={}, names={}),
    )
    folder = inferloom.Checkpoint(source="folder", metadata=config, tensors={}, folder=tmp_path)

    opened = open_checkpoint(folder, discover([plugin("architectures", mine)]))

    assert opened.architecture == "mine"


def test_an_outside_tokenizer_is_asked_first():
    checkpoint = tiny_llama(vocabulary=True)
    mine = inferloom.load_tokenizer(checkpoint)
    kind = TokenizerKind(name="mine", load=lambda vocabulary: mine)

    assert inferloom.load_tokenizer(checkpoint, plugins=[plugin("tokenizers", kind)]) is mine


class Only(Sampler):
    def __init__(self, token):
        self.token = token

    def apply(self, logits):
        logits.values[logits.tokens != self.token] = -np.inf


def sampler_with_option(name):
    return plugin(
        "samplers",
        SamplerKind(
            name="only",
            options=(Option(name=name, help="The only token.", type=str),),
            create=lambda options, context: options[name] and Only(int(options[name])),
            order=-10,
        ),
    )


def test_an_outside_sampler_keeps_an_option_that_a_built_in_has_too():
    with inferloom.load(tiny_llama(), plugins=[sampler_with_option("top_k")]) as model:
        assert model.generate([1, 2], max_tokens=3, top_k="9").tokens == [9, 9, 9]


def test_an_option_of_the_engine_or_of_an_equal_cannot_be_taken():
    rival = SamplerKind(
        name="rival", options=(Option(name="x", help="", type=int),), create=None, order=0
    )
    with pytest.raises(PluginError, match="'seed', which is already taken"):
        inferloom.load(tiny_llama(), plugins=[sampler_with_option("seed")])
    with pytest.raises(PluginError, match="'x', which is already taken"):
        inferloom.load(tiny_llama(), plugins=[sampler_with_option("x"), plugin("samplers", rival)])


def test_the_plugins_command_shows_what_is_replaced(beside_installed, tmp_path):
    plugins = beside_installed("installed", CLAIMS_LLAMA)
    (tmp_path / "given.py").write_text(CLAIMS_LLAMA)

    assert "The architecture 'llama' is replaced by installed (theirs 1.0)." in plugins()
    lines = plugins("--json", "--plugin", tmp_path / "given.py").splitlines()
    reports = {report["name"]: report for report in map(json.loads, lines)}
    for name in ("llama", "installed"):
        assert reports[name]["replaced"] == {"architecture": {"llama": "inferloom_plugin_given"}}
    assert reports["inferloom_plugin_given"]["replaced"] == {}
    assert reports["inferloom_plugin_given"]["problems"] == []
