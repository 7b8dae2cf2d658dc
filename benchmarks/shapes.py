"""The geometry of well-known models, under GGUF's keys and tensor names."""

import attrs


@attrs.frozen(kw_only=True)
class Shape:
    architecture: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    feed_forward: int
    """Of one expert, if there are any."""
    vocabulary: int
    experts: int = 0
    experts_used: int = 0
    is_tied: bool = False
    has_biases: bool = False
    vectors: dict[str, int] = attrs.field(factory=dict)
    """Each layer's norms and the like, besides `attn_norm`."""
    own_settings: dict[str, int | float | str] = attrs.field(factory=dict)

    def tensors(self):
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        stack, suffix = ((self.experts,), "_exps") if self.experts else ((), "")
        matrices = {
            "attn_q": (queries, self.width),
            "attn_k": (keys, self.width),
            "attn_v": (keys, self.width),
            "attn_output": (self.width, queries),
            **({"ffn_gate_inp": (self.experts, self.width)} if self.experts else {}),
            f"ffn_gate{suffix}": (*stack, self.feed_forward, self.width),
            f"ffn_up{suffix}": (*stack, self.feed_forward, self.width),
            f"ffn_down{suffix}": (*stack, self.width, self.feed_forward),
        }
        vectors = {"attn_norm": self.width, **self.vectors}
        block = {f"{name}.weight": (size,) for name, size in vectors.items()}
        block |= {f"{name}.weight": shape for name, shape in matrices.items()}
        if self.has_biases:
            block |= {f"{name}.bias": shape[:-1] for name, shape in matrices.items()}
        tables = ["token_embd"] if self.is_tied else ["token_embd", "output"]
        return {
            **{f"{name}.weight": (self.vocabulary, self.width) for name in tables},
            "output_norm.weight": (self.width,),
            **{f"blk.{i}.{name}": each for i in range(self.layers) for name, each in block.items()},
        }

    def settings(self):
        keys = {
            "block_count": self.layers,
            "context_length": 131_072,
            "embedding_length": self.width,
            "feed_forward_length": self.feed_forward,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.freq_base": 500_000.0,
            "rope.dimension_count": self.head_size,
            **self.own_settings,
        }
        if self.experts:
            keys["expert_count"] = self.experts
            keys["expert_used_count"] = self.experts_used
            keys["expert_feed_forward_length"] = self.feed_forward
        prefixed = {f"{self.architecture}.{key}": value for key, value in keys.items()}
        return {"general.architecture": self.architecture, **prefixed}


SHAPES = {
    # Llama-3.2-1B
    "1B": Shape(
        architecture="llama",
        layers=16,
        width=2048,
        heads=32,
        kv_heads=8,
        head_size=64,
        feed_forward=8192,
        vocabulary=128_256,
        is_tied=True,
        vectors={"ffn_norm": 2048},
    ),
    # Six of its 48 layers
    "Qwen3-30B-A3B": Shape(
        architecture="qwen3moe",
        layers=6,
        width=2048,
        heads=32,
        kv_heads=4,
        head_size=128,
        feed_forward=768,
        vocabulary=151_936,
        experts=128,
        experts_used=8,
        vectors={"ffn_norm": 2048, "attn_q_norm": 128, "attn_k_norm": 128},
    ),
    # Four of its 24 layers
    "gpt-oss-20b": Shape(
        architecture="gpt-oss",
        layers=4,
        width=2880,
        heads=64,
        kv_heads=8,
        head_size=64,
        feed_forward=2880,
        vocabulary=201_088,
        experts=32,
        experts_used=4,
        has_biases=True,
        vectors={"post_attention_norm": 2880, "attn_sinks": 64},
        own_settings={"attention.sliding_window": 128},
    ),
}
