"""The geometry of well-known models, under GGUF's keys and tensor names."""

import attrs


def weights(shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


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
    own_settings: dict[str, object] = attrs.field(factory=dict)

    def tensors(self):
        tables = ["token_embd"] if self.is_tied else ["token_embd", "output"]
        return {
            **{f"{name}.weight": (self.vocabulary, self.width) for name in tables},
            "output_norm.weight": (self.width,),
            **{
                f"blk.{layer}.{name}": shape
                for layer in range(self.layers)
                for name, shape in self.block(layer).items()
            },
        }

    def block(self, layer):
        matrices = self.mixer(layer) | self.feed_forward_matrices(self.feed_forward)
        vectors = {"attn_norm": self.width, **self.vectors}
        block = weights({name: (size,) for name, size in vectors.items()} | matrices)
        if self.has_biases:
            block |= {f"{name}.bias": shape[:-1] for name, shape in matrices.items()}
        return block

    def mixer(self, layer):
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "attn_q": (queries, self.width),
            "attn_k": (keys, self.width),
            "attn_v": (keys, self.width),
            "attn_output": (self.width, queries),
        }

    def feed_forward_matrices(self, size):
        stack, suffix = ((self.experts,), "_exps") if self.experts else ((), "")
        return {
            **({"ffn_gate_inp": (self.experts, self.width)} if self.experts else {}),
            f"ffn_gate{suffix}": (*stack, size, self.width),
            f"ffn_up{suffix}": (*stack, size, self.width),
            f"ffn_down{suffix}": (*stack, self.width, size),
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
            **self.family_settings(),
        }
        if self.experts:
            keys["expert_count"] = self.experts
            keys["expert_used_count"] = self.experts_used
            keys["expert_feed_forward_length"] = self.feed_forward
        prefixed = {f"{self.architecture}.{key}": value for key, value in keys.items()}
        return {"general.architecture": self.architecture, **prefixed}

    def family_settings(self):
        return {}


@attrs.frozen(kw_only=True)
class Qwen35(Shape):
    """Every fourth layer has gated attention, and the others a gated delta net."""

    state_heads: int
    state_size: int = 128

    def is_recurrent(self, layer):
        return layer % 4 != 3

    def block(self, layer):
        rates = ("ssm_a", "ssm_dt.bias") if self.is_recurrent(layer) else ()
        return super().block(layer) | dict.fromkeys(rates, (self.state_heads,))

    def mixer(self, layer):
        if not self.is_recurrent(layer):
            queries_and_gates = {"attn_q": (2 * self.heads * self.head_size, self.width)}
            norms = dict.fromkeys(("attn_q_norm", "attn_k_norm"), (self.head_size,))
            return super().mixer(layer) | queries_and_gates | norms
        inner = self.state_heads * self.state_size
        return {
            "attn_qkv": (3 * inner, self.width),
            "attn_gate": (inner, self.width),
            "ssm_alpha": (self.state_heads, self.width),
            "ssm_beta": (self.state_heads, self.width),
            "ssm_conv1d": (3 * inner, 4),
            "ssm_norm": (self.state_size,),
            "ssm_out": (self.width, inner),
        }

    def family_settings(self):
        return {
            "full_attention_interval": 4,
            "rope.dimension_count": self.head_size // 4,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": 4,
            "ssm.group_count": self.state_heads,
            "ssm.inner_size": self.state_heads * self.state_size,
            "ssm.state_size": self.state_size,
            "ssm.time_step_rank": self.state_heads,
        }


@attrs.frozen(kw_only=True)
class Gemma4(Shape):
    """Four layers in five have a window and heads of half the size. The last `shared` layers
    read another's cache, and have a feed-forward of twice the size."""

    shared: int
    per_layer: int
    window: int

    def is_windowed(self, layer):
        return layer % 5 != 4

    def is_shared(self, layer):
        return layer >= self.layers - self.shared

    def feed_forward_size(self, layer):
        return self.feed_forward * (2 if self.is_shared(layer) else 1)

    def tensors(self):
        own = {
            "per_layer_token_embd": (self.vocabulary, self.layers * self.per_layer),
            "per_layer_model_proj": (self.layers * self.per_layer, self.width),
            "per_layer_proj_norm": (self.per_layer,),
            "rope_freqs": (self.head_size // 2,),
        }
        return super().tensors() | weights(own)

    def block(self, layer):
        own = self.feed_forward_matrices(self.feed_forward_size(layer))
        own |= {"inp_gate": (self.per_layer, self.width), "proj": (self.width, self.per_layer)}
        return super().block(layer) | weights(own)

    def mixer(self, layer):
        size = self.head_size // 2 if self.is_windowed(layer) else self.head_size
        tensors = Shape.mixer(attrs.evolve(self, head_size=size), layer)
        tensors |= {"attn_q_norm": (size,), "attn_k_norm": (size,)}
        unused = ("attn_k", "attn_v", "attn_k_norm") if self.is_shared(layer) else ()
        return {name: shape for name, shape in tensors.items() if name not in unused}

    def family_settings(self):
        layers = range(self.layers)
        halved = ("attention.key_length_swa", "attention.value_length_swa")
        return {
            **dict.fromkeys((*halved, "rope.dimension_count_swa"), self.head_size // 2),
            "attention.shared_kv_layers": self.shared,
            "attention.sliding_window": self.window,
            "attention.sliding_window_pattern": [self.is_windowed(layer) for layer in layers],
            "embedding_length_per_layer_input": self.per_layer,
            "feed_forward_length": [self.feed_forward_size(layer) for layer in layers],
            "final_logit_softcapping": 30.0,
            "rope.freq_base_swa": 10_000.0,
        }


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
    # Four of Llama-3.1-8B's 32 layers
    "8B": Shape(
        architecture="llama",
        layers=4,
        width=4096,
        heads=32,
        kv_heads=8,
        head_size=128,
        feed_forward=14_336,
        vocabulary=128_256,
        is_tied=True,
        vectors={"ffn_norm": 4096},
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
    "Qwen3.5-0.8B": Qwen35(
        architecture="qwen35",
        layers=24,
        width=1024,
        heads=8,
        kv_heads=2,
        head_size=256,
        feed_forward=3584,
        vocabulary=248_320,
        is_tied=True,
        vectors={"post_attention_norm": 1024},
        state_heads=16,
    ),
    "Gemma 4 E2B": Gemma4(
        architecture="gemma4",
        layers=35,
        width=1536,
        heads=8,
        kv_heads=1,
        head_size=512,
        feed_forward=6144,
        vocabulary=262_144,
        is_tied=True,
        vectors={
            **dict.fromkeys(
                ("post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm"), 1536
            ),
            "layer_output_scale": 1,
        },
        shared=20,
        per_layer=256,
        window=512,
    ),
}
