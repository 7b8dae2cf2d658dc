"""OLMoE (Muennighoff et al., 2024) as an inferloom plugin, from a folder or a GGUF file."""

import inferloom
from inferloom import Checkpoint, Config, Graph, Outputs, Route, Value, Weights
from inferloom_layers import Layer, decoder, self_attention, translate_expert_decoder


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    return decoder(g, w, c, mixer=mixer, feed_forward=experts)


def mixer(g: Graph, x: Value, layer: Layer) -> Value:
    # OLMoE's norms on the queries and keys are applied because the layer has their tensors.
    return self_attention(g, x, layer, rope="halves")


def experts(g: Graph, x: Value, layer: Layer) -> Value:
    """Spelt out to show the ops. `expert_feed_forward` with `normalize=False` does the same."""
    w, c = layer.weights, layer.config
    logits = g.linear(x, w["ffn_gate_inp"])
    if logits.width != c.integer("expert_count"):
        raise c.wrong("expert_count", f"the {logits.width} that the router chooses among")
    route = Route(
        used=c.integer("expert_used_count"), normalize=c.flag("expert_weights_norm", False)
    )
    routing = g.route(logits, route)
    gate = g.expert_linear(x, w["ffn_gate_exps"], routing)
    up = g.expert_linear(x, w["ffn_up_exps"], routing)
    return g.expert_linear(g.silu(gate) * up, w["ffn_down_exps"], routing, summed=True)


DEFAULTS = {"num_experts": 64, "num_experts_per_tok": 8, "rms_norm_eps": 1e-5}


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    c.choice("clip_qkv", [None])  # a limit would change the answers, so it is refused
    settings = {"expert_weights_norm": c.flag("norm_topk_prob", False)}
    return translate_expert_decoder(
        checkpoint, "olmoe", defaults=DEFAULTS, settings=settings, interleave=False
    )


@inferloom.hookimpl
def inferloom_architectures() -> list[inferloom.Architecture]:
    return [
        inferloom.Architecture(
            name="olmoe", model_types=("olmoe",), build=build, from_huggingface=from_huggingface
        )
    ]
