"""GPT-2 (Radford et al., 2019) as an inferloom plugin, from a folder or a GGUF file."""

import inferloom
from inferloom import Attention, Checkpoint, Config, Graph, Outputs, Value, Weights


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    eps = c.number("attention.layer_norm_epsilon")
    heads = c.integer("attention.head_count")

    x = g.lookup(g.tokens, w["token_embd"]) + g.lookup(g.positions, w["position_embd"])
    attention = Attention(heads=heads, kv_heads=heads, head_size=x.width // heads)
    for layer in range(c.integer("block_count")):
        x = block(g, x, w[f"blk.{layer}"], attention, eps)
    x = g.layer_norm(x, w["output_norm"], eps)
    return Outputs(
        context_length=c.integer("context_length"),
        logits=g.linear(x, w["output" if "output" in w else "token_embd"]),
        states=x,
        pooling="last",
    )


def block(g: Graph, x: Value, w: Weights, attention: Attention, eps: float) -> Value:
    h = g.layer_norm(x, w["attn_norm"], eps)
    q, k, v = g.split(g.linear(h, w["attn_qkv"]), [x.width] * 3)
    x = x + g.linear(g.attention(q, k, v, attention), w["attn_output"])
    h = g.layer_norm(x, w["ffn_norm"], eps)
    return x + g.linear(g.gelu_tanh(g.linear(h, w["ffn_up"])), w["ffn_down"])


LAYER = r"(?:transformer\.)?h\.(\d+)\."
NAMES = {
    r"(?:transformer\.)?wte": "token_embd",
    r"(?:transformer\.)?wpe": "position_embd",
    r"(?:transformer\.)?ln_f": "output_norm",
    "lm_head": "output",
    LAYER + "ln_1": r"blk.\1.attn_norm",
    LAYER + r"attn\.c_attn": r"blk.\1.attn_qkv",
    LAYER + r"attn\.c_proj": r"blk.\1.attn_output",
    LAYER + "ln_2": r"blk.\1.ffn_norm",
    LAYER + r"mlp\.c_fc": r"blk.\1.ffn_up",
    LAYER + r"mlp\.c_proj": r"blk.\1.ffn_down",
}
STORED_MASKS = LAYER + r"attn\.(?:masked_)?bias"


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    # Other values would change the answers, so they are refused.
    c.choice("activation_function", ["gelu_new", "gelu_pytorch_tanh"], "gelu_new")
    c.choice("scale_attn_weights", [True], True)
    c.choice("scale_attn_by_inverse_layer_idx", [False], False)
    settings = {
        "context_length": c.integer("n_positions"),
        "embedding_length": c.integer("n_embd"),
        "feed_forward_length": c.integer("n_inner", 4 * c.integer("n_embd")),
        "block_count": c.integer("n_layer"),
        "attention.head_count": c.integer("n_head"),
        "attention.layer_norm_epsilon": c.number("layer_norm_epsilon", 1e-5),
    }
    view = checkpoint.translate("gpt2", settings=settings, names=NAMES, ignore=[STORED_MASKS])
    # The folder stores each block's matrices as [in, out].
    return view.with_tensors(
        {
            name: tensor.transposed()
            for name, tensor in view.tensors.items()
            if name.startswith("blk.") and len(tensor.shape) == 2
        }
    )


@inferloom.hookimpl
def inferloom_architectures() -> list[inferloom.Architecture]:
    return [
        inferloom.Architecture(
            name="gpt2", model_types=("gpt2",), build=build, from_huggingface=from_huggingface
        )
    ]
