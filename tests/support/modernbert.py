"""ModernBERT (Warner et al., 2024) as a plugin: an encoder in which most layers have a window."""

import numpy as np

import inferloom
from inferloom import Attention, Outputs, Rope


def build(g, w, c):
    eps, heads = c.number("attention.layer_norm_epsilon"), c.integer("attention.head_count")
    x = g.layer_norm(g.lookup(g.tokens, w["token_embd"]), w["token_embd_norm"], eps)
    head_size = x.width // heads
    for layer in range(c.integer("block_count")):
        block, is_local = w[f"blk.{layer}"], layer % 3 != 0
        # The setting counts both sides of a token; a window counts one side and the token itself.
        window = c.integer("attention.sliding_window") // 2 + 1
        attention = Attention(
            heads=heads,
            kv_heads=heads,
            head_size=head_size,
            kind="bidirectional",
            window=window if is_local else None,
        )
        base = 10_000.0 if is_local else 160_000.0
        frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
        rope = Rope(head_size=head_size, frequencies=frequencies, pairing="halves")

        h = g.layer_norm(x, block["attn_norm"], eps) if layer else x
        q, k, v = g.split(g.linear(h, block["attn_qkv"]), [x.width] * 3)
        h = g.attention(g.rope(q, rope), g.rope(k, rope), v, attention)
        x = x + g.linear(h, block["attn_output"])
        h = g.linear(g.layer_norm(x, block["ffn_norm"], eps), block["ffn_up"])
        gate, up = g.split(h, [h.width // 2] * 2)
        x = x + g.linear(g.gelu_erf(gate) * up, block["ffn_down"])
    x = g.layer_norm(x, w["output_norm"], eps)
    if "cls" not in w:
        return Outputs(context_length=c.integer("context_length"), states=x)
    x = g.layer_norm(g.gelu_erf(g.linear(x, w["cls"])), w["cls.norm"], eps)
    score = g.linear(x, w["cls.output"])
    return Outputs(context_length=c.integer("context_length"), relevance=score)


LAYER = r"(?:model\.)?layers\.(\d+)\."
NAMES = {
    r"(?:model\.)?embeddings\.tok_embeddings": "token_embd",
    r"(?:model\.)?embeddings\.norm": "token_embd_norm",
    r"(?:model\.)?final_norm": "output_norm",
    LAYER + "attn_norm": r"blk.\1.attn_norm",
    LAYER + r"attn\.Wqkv": r"blk.\1.attn_qkv",
    LAYER + r"attn\.Wo": r"blk.\1.attn_output",
    LAYER + "mlp_norm": r"blk.\1.ffn_norm",
    LAYER + r"mlp\.Wi": r"blk.\1.ffn_up",
    LAYER + r"mlp\.Wo": r"blk.\1.ffn_down",
    r"head\.dense": "cls",
    r"head\.norm": "cls.norm",
    "classifier": "cls.output",
}
MASKED_LM_HEAD = [r"head\..*", "decoder"]


def from_huggingface(checkpoint):
    c = checkpoint.config
    settings = {
        "context_length": c.integer("max_position_embeddings"),
        "block_count": c.integer("num_hidden_layers"),
        "attention.head_count": c.integer("num_attention_heads"),
        "attention.layer_norm_epsilon": c.number("norm_eps"),
        "attention.sliding_window": c.integer("local_attention"),
    }
    ignore = [] if "classifier.weight" in checkpoint.tensors else MASKED_LM_HEAD
    return checkpoint.translate("modern-bert", settings=settings, names=NAMES, ignore=ignore)


@inferloom.hookimpl
def inferloom_architectures():
    return [
        inferloom.Architecture(
            name="modern-bert",
            model_types=("modernbert",),
            build=build,
            from_huggingface=from_huggingface,
        )
    ]
