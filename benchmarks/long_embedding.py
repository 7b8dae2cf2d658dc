"""One text of 8,192 tokens through the shape of jina-embeddings-v2-base-en, with random weights.

It takes minutes, so it is measured once, whatever the number of rounds.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

import inferloom
from harness import Row, print_rows, wanted
from in_process import q8_0_file, sentences, timed
from sentence_embedding import MINILM, llama_embedding_seconds

JOB = "Jina base shape Q8_0, one text of 8,192 tokens"
LAYERS, WIDTH, FEED_FORWARD, HEADS, VOCABULARY, TOKENS = 12, 768, 3072, 12, 30_522, 8192
CONFIG = {
    "model_type": "bert",
    "position_embedding_type": "alibi",
    "feed_forward_type": "geglu",
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "intermediate_size": FEED_FORWARD,
    "num_attention_heads": HEADS,
    "max_position_embeddings": TOKENS,
}


def random_tensors():
    matrices = {
        "embeddings.word_embeddings": (VOCABULARY, WIDTH),
        "embeddings.token_type_embeddings": (2, WIDTH),
    }
    biased, norms = [], ["embeddings.LayerNorm"]
    for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
        parts = ("self.query", "self.key", "self.value", "output.dense")
        projections = [f"{layer}.attention.{part}" for part in parts]
        matrices |= dict.fromkeys(projections, (WIDTH, WIDTH))
        matrices[f"{layer}.mlp.gated_layers"] = (2 * FEED_FORWARD, WIDTH)
        matrices[f"{layer}.mlp.wo"] = (WIDTH, FEED_FORWARD)
        biased += [*projections, f"{layer}.mlp.wo"]
        norms += [f"{layer}.attention.output.LayerNorm", f"{layer}.mlp.layernorm"]
    rng = np.random.default_rng(0)
    return {
        **{
            f"{name}.weight": rng.standard_normal(shape, np.float32) * shape[1] ** -0.5
            for name, shape in matrices.items()
        },
        **{f"{name}.weight": np.ones(WIDTH, np.float32) for name in norms},
        **{f"{name}.bias": np.zeros(WIDTH, np.float32) for name in biased + norms},
    }


def write_folder(folder):
    """With BERT's vocabulary, as Jina's English models have it."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import save_file

    folder.mkdir()
    shutil.copy(hf_hub_download(MINILM, "vocab.txt"), folder)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file(random_tensors(), folder / "model.safetensors")
    return folder


def model_file(options):
    path = options.cache / "jina-Q8_0.gguf"
    if path.exists():
        return path
    with tempfile.TemporaryDirectory() as scratch:
        return q8_0_file(options, write_folder(Path(scratch, "jina")))


def long_text(tokenizer):
    words = " ".join(sentences(1000)).split()
    whole_words = [word for word in words if len(tokenizer.encode(word, add_special=False)) == 1]
    return " ".join(whole_words[: TOKENS - len(tokenizer.encode(""))])


def rows(options):
    if not wanted(options, JOB):
        return
    path = model_file(options)
    with inferloom.load(path, threads=options.threads) as model:
        text = long_text(model.tokenizer)
        ours = timed(lambda: model.embed(text))()
        theirs, their_tokens = llama_embedding_seconds(options, path, [text], TOKENS)
        assert model.stats.computed_tokens == their_tokens == TOKENS
    yield Row(job=JOB, peer="llama.cpp", unit="s", ours=ours, theirs=theirs)


if __name__ == "__main__":
    print_rows(rows, __doc__)
