"""The checks that run a model beside transformers: `ops`, `outputs` and `window`."""

from collections.abc import Collection, Sequence
from pathlib import Path

import attrs
import numpy as np

from inferloom import Checkpoint, load, ops
from inferloom.arrays import Floats
from inferloom.registry import Registry
from inferloom.sources import build_graph
from inferloom.testing import Finding
from inferloom_verify import _samples, _taps, _windows
from inferloom_verify._divergence import Observation, Verdict, judge, relative_error
from inferloom_verify._reference import Reference
from inferloom_verify._samples import Kind
from inferloom_verify._taps import Choice, Tap

_OUTPUT_ERROR = 1e-3
_OUTPUT_NAMES = {
    "encoder-decoder": "logits",
    "decoder": "logits",
    "reranker": "relevance scores",
    **dict.fromkeys(("classifier", "last-token classifier", "tagger"), "labels' logits"),
    "encoder": "states",
}


@attrs.frozen(kw_only=True)
class _Run:
    """One input through both the model and its reference."""

    length: int
    taps: list[Tap]
    verdict: Verdict
    output_error: float
    mask_windows: set[int]
    near_ties: int


def findings(checkpoint: Checkpoint, folder: Path, registry: Registry) -> list[Finding]:
    graph, outputs = build_graph(checkpoint, registry)
    recorder = _taps.Recorder(registry.backends["numpy"])
    with load(
        checkpoint,
        backend=_taps.BACKEND,
        cache_type_k="f32",
        cache_type_v="f32",
        plugins=[*registry.extras, recorder],
    ) as model:
        kind = _samples.kind_of(model.info, outputs.classifier)
        reference = Reference(folder, kind, checkpoint)

        def run(length: int, known_intermediates: Collection[Tap] = ()) -> _Run:
            results = recorder.start(_samples.compared_rows(kind))
            sample = _samples.run(model, kind, length, outputs.decoder_start_token)
            return _compare_with_reference(
                reference, kind, sample, results, recorder.choices(), known_intermediates
            )

        runs = [run(_samples.SHORT_LENGTH)]
        # The reference's settings count too, since the graph's window may be missing.
        attentions = (node.op for node in graph.nodes if isinstance(node.op, ops.Attention))
        windows = [*(op.window for op in attentions if op.window), *reference.window_settings()]
        reach = _windows.reach(windows, kind, model.info.context)
        if reach.length and not _fault(runs[0]):
            runs.append(run(reach.length, runs[0].verdict.intermediates))
    found = [_ops(runs), _outputs(runs, kind)]
    if reach.unreached:
        detail = (
            f"A window of {_listed(reach.unreached)} tokens is too long to be reached, so it is "
            f"unchecked. Verify a model with a window of at most {reach.limit:,}."
        )
        found.append(Finding(check="window", passed=None, detail=detail))
    return found


def _compare_with_reference(
    reference: Reference,
    kind: Kind,
    sample: _samples.Sample,
    results: dict[Tap, Floats],
    choices: Sequence[Choice],
    known_intermediates: Collection[Tap],
) -> _Run:
    trace = reference.run(sample.inputs, {tap.output.width for tap in results}, choices)
    observations, expected = trace.observations, [trace.output]
    if kind == "reranker":
        # transformers ends at the logit, and a reranker may go on to its sigmoid.
        sigmoid = (np.tanh(trace.output / 2) / 2 + 0.5).astype(np.float32)
        observations = [*observations, Observation("the sigmoid of its logit", sigmoid)]
        expected.append(sigmoid)
    length, output = sample.length, sample.output
    if output is None:
        output, expected = [*results.values()][-1], [trace.output[_samples.compared_rows(kind)]]
    return _Run(
        length=length,
        taps=list(results),
        verdict=judge(
            results, observations, length=length, known_intermediates=known_intermediates
        ),
        output_error=min(relative_error(output, each) for each in expected),
        mask_windows=trace.mask_windows,
        near_ties=trace.near_ties,
    )


def _ops(runs: Sequence[_Run]) -> Finding:
    short, last = runs[0], runs[-1]
    if fault := _fault(last):
        if last is not short:
            fault += f" That shows over {last.length:,} tokens, but not over {short.length}."
        return Finding(check="ops", passed=False, detail=fault)
    intermediates = short.verdict.intermediates
    detail = (
        f"{len(short.taps) - len(intermediates)} ops agree with transformers over "
        f"{_listed([run.length for run in runs])} tokens."
    )
    if intermediates:
        detail += (
            f" {len(intermediates)} more give intermediate values that it never forms, such as "
            f"{intermediates[0]}; what is computed from them agrees."
        )
    if near_ties := sum(run.near_ties for run in runs):
        detail += (
            f" In {near_ties:,} of its routers' choices it met a near tie, which is no fault, and "
            "was made to choose as the model did."
        )
    return Finding(check="ops", passed=True, detail=detail)


def _fault(run: _Run) -> str | None:
    if divergence := run.verdict.divergence:
        return f"The first op that differs is {divergence}.{_window_note(divergence.tap, run)}"
    # One key more or less among thousands can change a result by less than rounding does.
    for tap in run.taps:
        window = tap.attention and tap.attention.window
        if window and window < run.length and run.mask_windows and window not in run.mask_windows:
            fault = f"The first op that differs is {tap}: the reference has no such mask."
            return fault + _window_note(tap, run)
    if not run.output_error < _OUTPUT_ERROR:
        return (
            f"Every op's result is among the reference's, yet the outputs differ by "
            f"{run.output_error:.1e}. A step may be missing after {run.taps[-1]}, or its rows be "
            "reordered."
        )
    return None


def _window_note(tap: Tap, run: _Run) -> str:
    if tap.attention is None:
        return ""
    window = tap.attention.window
    if not run.mask_windows:
        return f" It has window={window}." if window and window < run.length else ""
    theirs = _listed(sorted(run.mask_windows))
    return f" It has window={window}; transformers' sliding layers have window={theirs}."


def _outputs(runs: Sequence[_Run], kind: Kind) -> Finding:
    passed = all(run.output_error < _OUTPUT_ERROR for run in runs)
    errors = " and ".join(f"{run.output_error:.1e} over {run.length:,} tokens" for run in runs)
    verb = "agree with" if passed else "differ from"
    detail = f"The {_OUTPUT_NAMES[kind]} {verb} transformers': the error is {errors}."
    return Finding(check="outputs", passed=passed, detail=detail)


def _listed(numbers: Sequence[int]) -> str:
    return " and ".join(f"{number:,}" for number in numbers)
