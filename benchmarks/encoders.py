"""MPNet and ModernBERT at Q8_0: sentences beside ONNX Runtime, and a long text beside llama.cpp.

The ONNX files are exported here, and quantized by ONNX Runtime's own dynamic int8 quantizer.
"""

import tempfile
from pathlib import Path

import inferloom
from harness import Row, median_pair, print_rows, wanted
from in_process import q8_0_file, sentences, timed
from long_embedding import TOKENS
from sentence_embedding import llama_embedding_seconds, load_onnx_runtime

SENTENCES = 256
MODERNBERT = "answerdotai/ModernBERT-base"
JOBS = {
    f"MPNet Q8_0, {SENTENCES} sentences": "sentence-transformers/all-mpnet-base-v2",
    f"ModernBERT Q8_0, {SENTENCES} sentences": MODERNBERT,
}
LONG_JOB = "ModernBERT Q8_0, one text of 8,192 tokens"


def onnx_file(options, repository):
    import torch
    import transformers
    from onnxruntime.quantization import quantize_dynamic

    class States(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModel.from_pretrained(
                repository, attn_implementation="eager"
            )

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]

    path = options.cache / f"{repository.rpartition('/')[2].lower()}-reduced-range.onnx"
    if not path.exists():
        names, ids = ["input_ids", "attention_mask"], torch.full((2, 8), 5)
        mask = (torch.arange(8) < torch.tensor([[8], [6]])).long()
        with tempfile.TemporaryDirectory(dir=options.cache) as scratch:
            exact, quantized = Path(scratch, "exact.onnx"), Path(scratch, "int8.onnx")
            axes = {name: {0: "batch", 1: "tokens"} for name in names}
            torch.onnx.export(
                States().eval(),
                (ids, mask),
                exact,
                input_names=names,
                dynamic_axes=axes,
                dynamo=False,
            )
            # Without VNNI, products of full-range weights saturate and the vectors are noise.
            quantize_dynamic(exact, quantized, per_channel=True, reduce_range=True)
            quantized.rename(path)
    return path


def sentence_row(options, job, repository):
    texts, path = sentences(SENTENCES), q8_0_file(options, repository)
    peer = load_onnx_runtime(options.threads, onnx_file(options, repository), repository)
    with inferloom.load(path, threads=options.threads) as model:
        # A warm-up, and proof that they do the same job.
        cosine = (model.embed(texts[:32]) * peer(texts[:32])).sum(axis=1).mean()
        assert cosine > 0.8, f"{job}: the two programs' vectors have a mean cosine of {cosine:.2f}"
        runners = [timed(lambda embed=embed: embed(texts)) for embed in (model.embed, peer)]
        pairs = [[len(texts) / run() for run in runners] for _ in range(options.rounds)]
    ours, theirs = median_pair(pairs)
    return Row(job=job, peer="ONNX Runtime int8", unit="sentences/s", ours=ours, theirs=theirs)


def long_row(options):
    path = q8_0_file(options, MODERNBERT)
    with inferloom.load(path, threads=options.threads) as model:
        tokenizer = model.tokenizer
        words = [word for word in " ".join(sentences(1000)).split() if word.isalpha()]
        ids = tokenizer.encode(" ".join(words), add_special=False)
        text = tokenizer.decode(ids[: TOKENS - len(tokenizer.encode(""))])
        ours = timed(lambda: model.embed(text))()
        theirs, their_tokens = llama_embedding_seconds(
            options, path, [text], TOKENS, "--pooling", "mean"
        )
        assert model.stats.computed_tokens == their_tokens == TOKENS
    return Row(job=LONG_JOB, peer="llama.cpp", unit="s", ours=ours, theirs=theirs)


def rows(options):
    for job, repository in JOBS.items():
        if wanted(options, job):
            yield sentence_row(options, job, repository)
    if wanted(options, LONG_JOB):
        yield long_row(options)


if __name__ == "__main__":
    print_rows(rows, __doc__)
