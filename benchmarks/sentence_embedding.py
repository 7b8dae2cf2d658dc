"""all-MiniLM-L6-v2 on 1,000 sentences, text to vector: Q8_0 beside three peers.

The peers that pad get their texts sorted by length.
"""

import re
import subprocess
import sys

import numpy as np

import inferloom
from harness import Row, llama_program, median_pair, print_rows, wanted
from in_process import q8_0_file, sentences, timed

JOB = "MiniLM Q8_0, 1,000 sentences"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"
PADDED_BATCH = 16  # from 4 to 32, ONNX Runtime's speed hardly changes


def llama_embedding_seconds(options, path, texts, batch_tokens, *more):
    """The time that llama-embedding reports, which leaves out loading and tokenizing."""
    lines = options.cache / "embedding-input.txt"
    lines.write_text("\n".join(texts))
    sizes = ["-c", batch_tokens, "-b", batch_tokens, "-ub", batch_tokens, "-t", options.threads]
    flags = ["-m", path, "-f", lines, *sizes, "--no-escape", "--embd-output-format", "array", *more]
    command = [str(word) for word in (llama_program(options, "llama-embedding"), *flags, "-lv", 4)]
    for _ in range(3):  # it sometimes exits before its log is written out
        log = subprocess.run(command, capture_output=True, check=True, errors="replace").stderr
        if report := re.search(r"prompt eval time = +([\d.]+) ms / +(\d+)", log):
            return float(report[1]) / 1000, int(report[2])
    sys.exit(f"llama-embedding reported no time:\n{log[-2000:]}")


def load_onnx_runtime(threads, path, repository):
    import onnxruntime

    import tokenizers

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, settings)
    tokenizer = tokenizers.Tokenizer.from_pretrained(repository)
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed_batch(batch):
        ids = np.array([row + [0] * (len(batch[-1]) - len(row)) for row in batch])
        mask = (np.arange(ids.shape[1]) < [[len(row)] for row in batch]).astype(np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        inputs = {each.name: inputs[each.name] for each in session.get_inputs()}
        sums = np.einsum("stw,st->sw", session.run(None, inputs)[0], mask.astype(np.float32))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def embed(texts):
        encoded = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
        order = np.argsort([len(ids) for ids in encoded])
        batches = np.array_split(order, -(-len(texts) // PADDED_BATCH))
        vectors = np.vstack([embed_batch([encoded[i] for i in batch]) for batch in batches])
        return vectors[np.argsort(order)]

    return embed


def load_sentence_transformers(threads):
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    return SentenceTransformer(MINILM, device="cpu").encode


def rows(options):
    if not wanted(options, JOB):
        return
    from huggingface_hub import hf_hub_download

    texts, path = sentences(1000), q8_0_file(options, MINILM)
    published = hf_hub_download(MINILM_ONNX, "onnx/model_quantized.onnx")
    onnx_runtime = load_onnx_runtime(options.threads, published, MINILM)
    sentence_transformers = load_sentence_transformers(options.threads)
    peers = {  # and how many pairs of runs; the nearest peer needs the most
        "ONNX Runtime int8": (timed(lambda: onnx_runtime(texts)), 5 * options.rounds),
        "llama.cpp": (
            lambda: llama_embedding_seconds(options, path, texts, 256)[0],
            options.rounds,
        ),
        "sentence-transformers": (timed(lambda: sentence_transformers(texts)), options.rounds),
    }
    with inferloom.load(path, threads=options.threads) as model:
        # A warm-up, and proof that they all do the same job.
        reference = sentence_transformers(texts[:32])
        for embed in (model.embed, onnx_runtime):
            assert (embed(texts[:32]) * reference).sum(axis=1).min() > 0.95
        for peer, (run, pairs) in peers.items():
            runners = (timed(lambda: model.embed(texts)), run)
            ours, theirs = median_pair(
                [[len(texts) / each() for each in runners] for _ in range(pairs)]
            )
            yield Row(job=JOB, peer=peer, unit="sentences/s", ours=ours, theirs=theirs)


if __name__ == "__main__":
    print_rows(rows, __doc__)
