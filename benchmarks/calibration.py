"""`convert --calibrate` beside `llama-quantize` with an importance matrix from the same text.

`llama-perplexity` judges both tools' files, by their mean KL divergence from F16. Every file and
figure is kept in --cache, so a run that was stopped goes on.
"""

import json
import re
import subprocess
import time
from pathlib import Path

from harness import INFERLOOM, llama_program, make_parser, output_of, wanted
from llama_models import model_file

JOBS = {
    "SmolLM2": ["Q4_0"],
    "SmolLM2-360M": ["Q4_0"],
    "Granite MoE": ["Q4_K_M", "IQ4_XS", "Q3_K_M"],
}
SIZED = {"Granite MoE": ["Q4_K_M", "Q3_K_M"]}
PEER = "llama-quantize --imatrix"
TOOLS = (PEER, "convert --calibrate FILE", "convert --calibrate", "convert --size")


def kept(path, make):
    """`make` writes to the path that it is given."""
    if not path.exists():
        make(partial := path.with_name(f"partial-{path.name}"))
        partial.rename(path)
    return path


def llama(options, name, *arguments):
    return output_of(llama_program(options, name), "-t", options.threads, *arguments)


def quantized(options, model, recipe, tool):
    base = model_file(options, model, "F16")
    path = base.with_name(f"{base.stem}-{recipe}-{TOOLS.index(tool)}.gguf")
    text = options.calibration

    def importance(to):
        llama(options, "llama-imatrix", "-m", base, "-f", text, "-o", to, "--no-ppl")

    def theirs(to):
        matrix = kept(base.with_name(f"{base.stem}-imatrix.gguf"), importance)
        program = llama_program(options, "llama-quantize")
        output_of(program, "--imatrix", matrix, base, to, recipe, options.threads)

    def ours(to):
        flags = ["--quantize", recipe]
        if tool.endswith("--size"):
            flags = ["--size", quantized(options, model, recipe, PEER).stat().st_size]
        flags += ["--calibrate"] if tool.endswith("--calibrate") else ["--calibrate", text]
        started = time.perf_counter()
        output_of(*INFERLOOM, "convert", base, to, "-t", options.threads, *flags)
        path.with_suffix(".seconds").write_text(f"{time.perf_counter() - started:.0f}")

    return kept(path, theirs if tool == PEER else ours)


def divergence(options, model, path, text):
    base = model_file(options, model, "F16")
    flags = ["-f", text, "--chunks", options.chunks, "--kl-divergence-base"]

    def save_logits(to):
        llama(options, "llama-perplexity", "-m", base, *flags, to)

    def measure(to):
        logits = kept(base.with_name(f"{base.stem}-{text.stem}.logits"), save_logits)
        command = [llama_program(options, "llama-perplexity"), "-t", options.threads, "-m", path]
        command += [*flags, logits, "--kl-divergence"]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
        to.write_text(re.search(r"Mean +KLD: +(\S+)", done.stdout + done.stderr)[1])

    return json.loads(kept(path.with_name(f"{path.stem}-{text.stem}.kl"), measure).read_text())


def results(options):
    for model, recipes in JOBS.items():
        for recipe in recipes:
            for tool in TOOLS if recipe in SIZED.get(model, ()) else TOOLS[:-1]:
                if wanted(options, f"{model} {recipe} {tool}"):
                    path = quantized(options, model, recipe, tool)
                    found = [divergence(options, model, path, text) for text in options.texts]
                    yield model, recipe, tool, path, found


def draw(points, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(6.4, 4), layout="constrained")
    for tool, style in zip(TOOLS, ("s-", "o-", "^-", "D"), strict=True):
        own = sorted((size, kl, recipe) for each, recipe, size, kl in points if each == tool)
        axes.plot([each[0] for each in own], [each[1] for each in own], style, label=tool)
        for size, kl, recipe in own if tool == PEER else ():
            axes.annotate(recipe, (size, kl), xytext=(4, 6), textcoords="offset points")
    axes.set(xlabel="file size, MB", ylabel="mean KL divergence from F16", xmargin=0.15)
    axes.set_ylim(0, 1.12 * max(kl for *_, kl in points))
    axes.set_title("granite-3.1-1b-a400m, mean over the texts (lower is better)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main(options):
    names = [text.stem for text in options.texts]
    print(f"| model | recipe | made by | MB | seconds | {' | '.join(names)} |")
    print(f"|---|---|---|--:|--:|{'--:|' * len(names)}")
    peers, points = {}, []
    for model, recipe, tool, path, found in results(options):
        cells = [f"{kl:.4f}" for kl in found]
        if tool == PEER:
            peers[model, recipe] = found
        elif peer := peers.get((model, recipe)):
            cells = [f"{a:.4f} ({a / b - 1:+.0%})" for a, b in zip(found, peer, strict=True)]
        size = path.stat().st_size / 1e6
        seconds = "" if tool == PEER else path.with_suffix(".seconds").read_text()
        row = [model, recipe, f"`{tool}`", f"{size:.1f}", seconds, *cells]
        print(f"| {' | '.join(row)} |", flush=True)
        if model in SIZED:
            points.append((tool, recipe, size, sum(found) / len(found)))
    if options.plot:
        draw(points, options.plot)


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("calibration", type=Path, help="the text that both tools calibrate on")
    parser.add_argument("texts", type=Path, nargs="+", help="other texts, to judge on")
    parser.add_argument("--chunks", type=int, default=4, help="of 512 tokens, from each text")
    parser.add_argument("--plot", type=Path, help="draw Granite's quality against size here")
    main(parser.parse_args())
