"""Real weights of the LLaMA family."""

import attrs
import pytest

from inferloom import Tensor
from inferloom.registry import discover
from inferloom.sources import open_checkpoint
from support import assets, llama_cpp, real_decoders
from support.references import assert_same_distributions, load, on_both_backends

pytestmark = [pytest.mark.reference, on_both_backends]


@pytest.mark.parametrize("source", [assets.hub_folder, llama_cpp.gguf], ids=["folder", "gguf"])
def test_logits_and_greedy_tokens_match_transformers(source, backend):
    with load(source(assets.SMOLLM2), backend) as model:
        real_decoders.expected(assets.SMOLLM2).check(model)


def test_as_a_minicpm_with_the_inverse_scales_folded_in(backend):
    scales = {"embedding_scale": 12.0, "residual_scale": 0.25, "logit_scale": 9.0}
    llama = open_checkpoint(assets.hub_folder(assets.SMOLLM2), discover())

    def times(name, factor):
        return Tensor.from_array(name, llama.tensors[name].to_numpy() * factor)

    branch_ends = ("attn_output.weight", "ffn_down.weight")
    factors = {name: 1 / 0.25 for name in llama.tensors if name.endswith(branch_ends)}
    # The tied head shrinks along with the embeddings, so the last norm makes up for both.
    factors |= {"token_embd.weight": 1 / 12.0, "output_norm.weight": 12.0 * 9.0}
    metadata = {key.replace("llama.", "minicpm."): value for key, value in llama.metadata.items()}
    metadata |= {f"minicpm.{key}": value for key, value in scales.items()}
    minicpm = attrs.evolve(
        llama.with_tensors({name: times(name, factor) for name, factor in factors.items()}),
        metadata=metadata | {"general.architecture": "minicpm"},
    )

    expected = real_decoders.expected(assets.SMOLLM2)
    with load(minicpm, backend) as model:
        assert model.info.architecture == "minicpm"
        assert_same_distributions(expected.logits, model.logits(expected.ids))
