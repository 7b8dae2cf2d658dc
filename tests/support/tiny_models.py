"""Seeded random models under GGUF's names, made without Torch. `inferloom.load` takes them.

Norm weights and biases lie far from 1 and 0, so that leaving one out shows. With
`vocabulary=True` a model gets the byte vocabulary below instead of `vocabulary_size` bare ids.
`settings` adds metadata keys, given without the architecture's prefix.
"""

import numpy as np

from inferloom import Checkpoint, Tensor, Vocabulary

# Token `b` is the byte `b`; the control tokens follow.
CONTROL_TOKENS = ("<s>", "</s>", "<pad>", "<|im_start|>", "<|im_end|>")
BOS, EOS, PAD, TURN_START, TURN_END = range(256, 256 + len(CONTROL_TOKENS))
# llama.cpp refuses a vocabulary without merges, so two NUL bytes make one last token.
BYTE_VOCABULARY_SIZE = TURN_END + 2
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_vocabulary(*, add_bos=False, add_eos=False, chat_template=None):
    """GGUF's tokenizer keys for a byte-level BPE."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    stand_ins = iter(range(256, 512))
    symbols = [chr(byte if byte in printable else next(stand_ins)) for byte in range(256)]
    keys = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*symbols, *CONTROL_TOKENS, symbols[0] * 2],
        "tokenizer.ggml.token_type": [1] * 256 + [3] * len(CONTROL_TOKENS) + [1],
        "tokenizer.ggml.merges": [f"{symbols[0]} {symbols[0]}"],
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.ggml.padding_token_id": PAD,
        "tokenizer.ggml.seperator_token_id": EOS,
        "tokenizer.ggml.add_bos_token": add_bos,
        "tokenizer.ggml.add_eos_token": add_eos,
    }
    return keys | ({"tokenizer.chat_template": chat_template} if chat_template else {})


class RandomTensors:
    """Collects random float32 tensors at scales that keep activations near 1."""

    def __init__(self, seed):
        self._rng = np.random.default_rng(seed)
        self.arrays = {}

    def add(self, name, shape, *, mean=0.0, spread=1.0):
        self.arrays[name] = mean + spread * self._rng.standard_normal(shape, np.float32)

    def linear(self, name, rows, columns, *, bias=False, gain=1.0):
        self.add(f"{name}.weight", (rows, columns), spread=gain * columns**-0.5)
        if bias:
            self.add(f"{name}.bias", rows, spread=0.3)

    def norm(self, name, size, *, bias=False):
        self.add(f"{name}.weight", size, mean=1.0, spread=0.4)
        if bias:
            self.add(f"{name}.bias", size, spread=0.3)

    def checkpoint(self, architecture, settings, tokenizer_keys=None):
        source = f"tiny-{architecture}"
        metadata = {"general.architecture": architecture}
        metadata |= {f"{architecture}.{key}": value for key, value in settings.items()}
        return Checkpoint(
            source=source,
            metadata=metadata | (tokenizer_keys or {}),
            tensors={name: Tensor.from_array(name, array) for name, array in self.arrays.items()},
            vocabulary=tokenizer_keys and Vocabulary(source=source, metadata=tokenizer_keys),
        )


def tiny_llama(
    *,
    width=64,
    layers=2,
    heads=4,
    kv_heads=2,
    head_size=None,
    feed_forward=96,
    experts=0,
    vocabulary_size=101,
    context=256,
    tied=False,
    vocabulary=False,
    chat_template=CHAT_TEMPLATE,
    architecture="llama",
    settings={},
    seed=0,
):
    """A decoder. `architecture` may be any that has LLaMA's or Qwen's tensors.

    With `experts` it is a mixture, whose tokens use two each.
    """
    head_size = head_size or width // heads
    rows = BYTE_VOCABULARY_SIZE if vocabulary else vocabulary_size
    tensors = RandomTensors(seed)
    tensors.linear("token_embd", rows, width, gain=2.0)
    for block in (f"blk.{layer}" for layer in range(layers)):
        tensors.norm(f"{block}.attn_norm", width)
        for name, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
            biased = architecture == "qwen2"
            tensors.linear(f"{block}.attn_{name}", count * head_size, width, bias=biased)
        if architecture.startswith(("qwen3", "gemma3")):
            tensors.norm(f"{block}.attn_q_norm", head_size)
            tensors.norm(f"{block}.attn_k_norm", head_size)
        tensors.linear(f"{block}.attn_output", width, heads * head_size)
        tensors.norm(f"{block}.ffn_norm", width)
        if experts:
            tensors.linear(f"{block}.ffn_gate_inp", experts, width, gain=2.0)
        for name in ("gate", "up", "down"):
            shape = (width, feed_forward) if name == "down" else (feed_forward, width)
            if experts:
                stack = f"{block}.ffn_{name}_exps.weight"
                tensors.add(stack, (experts, *shape), spread=shape[1] ** -0.5)
            else:
                tensors.linear(f"{block}.ffn_{name}", *shape)
    tensors.norm("output_norm", width)
    if not tied:
        tensors.linear("output", rows, width, gain=2.0)
    keys = _geometry(width, layers, heads, feed_forward, context) | {
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.dimension_count": head_size,
    }
    if experts:
        keys |= {"expert_count": experts, "expert_used_count": 2}
    tokenizer_keys = byte_vocabulary(chat_template=chat_template) if vocabulary else None
    return tensors.checkpoint(architecture, keys | settings, tokenizer_keys)


def tiny_gpt_oss(*, heads=4, feed_forward=96, **sizes):
    keys = {"attention.sliding_window": 7, "expert_feed_forward_length": feed_forward}
    sizes |= {"heads": heads, "feed_forward": feed_forward, "experts": 5}
    checkpoint = tiny_llama(architecture="gpt-oss", settings=keys, **sizes)
    added, renamed = RandomTensors(1), {}
    for name, tensor in checkpoint.tensors.items():
        if "ffn_norm" in name:
            renamed |= {name: None, name.replace("ffn_norm", "post_attention_norm"): tensor}
            added.add(name.replace("ffn_norm", "attn_sinks"), heads)
        elif "ffn_" in name:
            added.add(name.replace(".weight", ".bias"), tensor.shape[:-1], spread=0.3)
    return checkpoint.with_tensors(
        renamed | {name: Tensor.from_array(name, array) for name, array in added.arrays.items()}
    )


def tiny_gemma(architecture="gemma3", settings={}, **sizes):
    """A Gemma 2 or 3 with the byte vocabulary, and a window on every other layer."""
    window = {"attention.sliding_window": 9, "attention.sliding_window_pattern": 2}
    model = tiny_llama(
        architecture=architecture, settings=window | settings, tied=True, vocabulary=True, **sizes
    )
    norms = RandomTensors(1)
    for layer in range(model.config.integer("block_count")):
        for name in ("post_attention_norm", "post_ffw_norm"):
            norms.norm(f"blk.{layer}.{name}", model.config.integer("embedding_length"))
    return model.with_tensors(norms.checkpoint(architecture, {}).tensors)


def tiny_t5(
    *,
    width=64,
    layers=2,
    decoder_layers=2,
    heads=3,
    head_size=32,
    feed_forward=96,
    vocabulary_size=101,
    context=256,
    gated=True,
    tied=False,
    vocabulary=False,
    settings={},
    seed=0,
):
    """An encoder-decoder, or with `decoder_layers=0` a "t5encoder".

    The decoder starts from token 0, or from `PAD` with a vocabulary.
    """
    rows = BYTE_VOCABULARY_SIZE if vocabulary else vocabulary_size
    tensors = RandomTensors(seed)

    def attention(name):
        tensors.norm(f"{name}_norm", width)
        tensors.linear(f"{name}_q", heads * head_size, width, gain=head_size**-0.5)
        tensors.linear(f"{name}_k", heads * head_size, width)
        tensors.linear(f"{name}_v", heads * head_size, width)
        tensors.linear(f"{name}_o", width, heads * head_size)

    def stack(name, count):
        tensors.add(f"{name}.blk.0.attn_rel_b.weight", (32, heads))
        for block in (f"{name}.blk.{layer}" for layer in range(count)):
            attention(f"{block}.attn")
            if name == "dec":
                attention(f"{block}.cross_attn")
            tensors.norm(f"{block}.ffn_norm", width)
            if gated:
                tensors.linear(f"{block}.ffn_gate", feed_forward, width)
            tensors.linear(f"{block}.ffn_up", feed_forward, width)
            tensors.linear(f"{block}.ffn_down", width, feed_forward)
        tensors.norm(f"{name}.output_norm", width)

    tensors.add("token_embd.weight", (rows, width))
    stack("enc", layers)
    keys = _geometry(width, layers, heads, feed_forward, context) | {
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.relative_buckets_count": 32,
    }
    if decoder_layers:
        stack("dec", decoder_layers)
        if not tied:
            tensors.linear("output", rows, width, gain=2.0)
        keys["decoder_block_count"] = decoder_layers
        keys["decoder_start_token_id"] = PAD if vocabulary else 0
    tokenizer_keys = byte_vocabulary(add_eos=True) if vocabulary else None
    architecture = "t5" if decoder_layers else "t5encoder"
    return tensors.checkpoint(architecture, keys | settings, tokenizer_keys)


def tiny_bert(
    *,
    width=64,
    layers=2,
    heads=2,
    feed_forward=96,
    vocabulary_size=101,
    context=256,
    reranker=False,
    jina=None,
    vocabulary=False,
    settings={},
    seed=0,
):
    """An encoder with mean pooling, or a cross-encoder.

    `jina` may be "en" or "code" for that variant of "jina-bert-v2", in the split layout.
    """
    tensors = RandomTensors(seed)
    rows = BYTE_VOCABULARY_SIZE if vocabulary else vocabulary_size
    tensors.add("token_embd.weight", (rows, width))
    tensors.add("token_types.weight", (2, width), spread=0.5)
    if not jina:
        tensors.add("position_embd.weight", (context, width), spread=0.5)
    tensors.norm("token_embd_norm", width, bias=True)
    norms = ["attn_output_norm", "layer_output_norm"]
    if jina == "code":
        norms += ["attn_q_norm", "attn_k_norm", "attn_norm_2"]
    for block in (f"blk.{layer}" for layer in range(layers)):
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            tensors.linear(f"{block}.{name}", width, width, bias=True)
        for name in norms:
            tensors.norm(f"{block}.{name}", width, bias=True)
        if jina:
            tensors.linear(f"{block}.ffn_gate", feed_forward, width)
        tensors.linear(f"{block}.ffn_up", feed_forward, width, bias=not jina)
        tensors.linear(f"{block}.ffn_down", width, feed_forward, bias=True)
    if reranker:
        tensors.linear("cls", width, width, bias=True)
        tensors.linear("cls.output", 1, width, bias=True)
    keys = _geometry(width, layers, heads, feed_forward, context) | {
        "attention.layer_norm_epsilon": 1e-12,
        "attention.causal": False,
        "pooling_type": 4 if reranker else 1,
    }
    tokenizer_keys = None
    if vocabulary:
        tokenizer_keys = byte_vocabulary(add_bos=True, add_eos=True)
        tokenizer_keys["tokenizer.ggml.token_type_count"] = 2
    return tensors.checkpoint("jina-bert-v2" if jina else "bert", keys | settings, tokenizer_keys)


def write_gguf(checkpoint, path):
    """Write a checkpoint with the `gguf` package, each tensor in its own type. Returns `path`."""
    import gguf

    writer = gguf.GGUFWriter(path, checkpoint.architecture)
    vocabulary = checkpoint.vocabulary.metadata if checkpoint.vocabulary else {}
    for key, value in {**vocabulary, **checkpoint.metadata}.items():
        if key != "general.architecture":
            value = value.tolist() if isinstance(value, np.ndarray) else value
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind.UINT32 if kind == kind.INT32 else kind)
    for name, tensor in checkpoint.tensors.items():
        stored = tensor.read(0, tensor.row_count).reshape(*tensor.shape[:-1], -1)
        writer.add_tensor(name, stored, raw_dtype=gguf.GGMLQuantizationType(tensor.type.gguf_id))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _geometry(width, layers, heads, feed_forward, context):
    return {
        "embedding_length": width,
        "block_count": layers,
        "attention.head_count": heads,
        "feed_forward_length": feed_forward,
        "context_length": context,
    }
