"""GGUF files and safetensors folders for tests of the loaders, written without inferloom's help."""

import json
import struct

import numpy as np

from inferloom.registry import discover
from inferloom.sources import open_checkpoint
from support.tiny_models import CONTROL_TOKENS, byte_vocabulary

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234567\n"

_DTYPES = {"float32": "F32", "float16": "F16", "int64": "I64", "int32": "I32", "bool": "BOOL"}


def opened(source, **options):
    return open_checkpoint(source, discover(), **options)


def stored(tensor):
    return tensor.read(0, tensor.row_count).tobytes()


def contents(checkpoint):
    """Each tensor's type, shape and bytes, for comparing checkpoints."""
    return {
        name: (tensor.type.name, tensor.shape, stored(tensor))
        for name, tensor in checkpoint.tensors.items()
    }


def write_gguf_parts(checkpoint, path, *, alignment=None, tensors_per_part=0, extend=None):
    """Write with the `gguf` package, which `extend` may add keys through. Returns the files."""
    import gguf

    writer = gguf.GGUFWriter(path, checkpoint.architecture, split_max_tensors=tensors_per_part)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in checkpoint.metadata.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    if extend:
        extend(writer)
    for name, tensor in checkpoint.tensors.items():
        writer.add_tensor(name, tensor.to_numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)


def patched(data, name, skip, layout, *values):
    """A GGUF's bytes, with `values` put `skip` bytes after the name of a key or tensor."""
    encoded = struct.pack("<Q", len(name)) + name.encode()
    changed = bytearray(data)
    struct.pack_into(layout, changed, data.index(encoded) + len(encoded) + skip, *values)
    return bytes(changed)


def safetensors_bytes(arrays, *, edit=None):
    """A uint16 array is stored as BF16. `edit` may change the header's table in place."""
    table, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, array in arrays.items():
        dtype = "BF16" if array.dtype == np.uint16 else _DTYPES[array.dtype.name]
        span = [offset, offset := offset + array.nbytes]
        table[name] = {"dtype": dtype, "shape": list(array.shape), "data_offsets": span}
    if edit:
        edit(table)
    header = json.dumps(table).encode()
    return struct.pack("<Q", len(header)) + header + b"".join(a.tobytes() for a in arrays.values())


def llama_arrays(*, width=32, layers=1, vocabulary_size=270):
    """The random weights of a LLaMA under transformers' names, and its `config.json`."""
    shapes = {"model.embed_tokens": (vocabulary_size, width), "model.norm": (width,)}
    for layer in (f"model.layers.{index}" for index in range(layers)):
        for name in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"{layer}.{name}"] = (width,)
        for name in ("self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o"):
            shapes[f"{layer}.{name}_proj"] = (width, width)
        for name in ("gate", "up", "down"):
            shapes[f"{layer}.mlp.{name}_proj"] = (width, width)
    rng = np.random.default_rng(0)
    arrays = {
        f"{name}.weight": rng.standard_normal(shape, np.float32) / 4
        for name, shape in shapes.items()
    }
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "max_position_embeddings": 64,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "vocab_size": vocabulary_size,
    }
    return arrays, config


def folder_files(arrays, config, *, shards=1):
    """The files of a Hugging Face folder, as a mapping from names to bytes."""
    files = {"config.json": json.dumps(config).encode()}
    if shards == 1:
        return files | {"model.safetensors": safetensors_bytes(arrays)}
    places = {}
    for index in range(shards):
        file_name = f"model-{index + 1:05}-of-{shards:05}.safetensors"
        names = list(arrays)[index::shards]
        files[file_name] = safetensors_bytes({name: arrays[name] for name in names})
        places |= dict.fromkeys(names, file_name)
    return files | {"model.safetensors.index.json": json.dumps({"weight_map": places}).encode()}


def tokenizer_file():
    """The bytes of a `tokenizer.json` with the byte vocabulary of `tiny_models`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tokens = byte_vocabulary()["tokenizer.ggml.tokens"]
    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(ids, [(tokens[0], tokens[0])]))
    tokenizer.add_special_tokens(list(CONTROL_TOKENS))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer.to_str().encode()


def write_folder(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def tensor_types(checkpoint):
    return {name: tensor.type.name for name, tensor in checkpoint.tensors.items()}
