import json
import math
from pathlib import Path

import numpy as np
import pytest

from inferloom_perplexity import perplexity
from inferloom_perplexity._estimate import MIN_CHUNKS, ChunkLoss, Tally, t_quantile
from inferloom_perplexity._protocol import shuffled
from support import cli


@pytest.fixture(scope="module")
def real_losses():
    measured = json.loads(Path(__file__).with_name("smollm2_losses.json").read_text())
    return [
        ChunkLoss(index=index, tokens=255, total=255 * loss, total_of_squares=0)
        for index, loss in enumerate(measured["losses"])
    ]


@pytest.mark.parametrize("precision", [0.2, 0.1, 0.05])
def test_the_interval_at_the_stop_covers_the_full_figure(real_losses, precision):
    total = len(real_losses)
    full = math.exp(np.mean([loss.loss for loss in real_losses]))
    covered, stops = 0, []
    for seed in range(1000):
        tally = Tally(total, total, precision)
        for index in shuffled(total, seed):
            tally.add(real_losses[index])
            if tally.is_precise:
                break
        low, high = tally.estimate.interval
        covered += low <= full <= high
        stops.append(len(tally.losses))

    print(f"covered {covered} of 1,000, after a median of {np.median(stops):.0f} chunks")
    assert 930 <= covered <= 975  # an interval that is too wide would be wrong too
    assert min(stops) >= MIN_CHUNKS and max(stops) < total / 2


def test_the_interval_is_the_textbook_one_for_a_finite_population(tiny, api, story):
    report = perplexity(api(tiny.llama), story, context=32, shuffle=True, chunks=21)

    losses = np.array([chunk.loss for chunk in report.chunk_losses])
    margin = 2.08596 * losses.std(ddof=1) / math.sqrt(21) * math.sqrt(1 - 21 / 62)
    assert report.interval == pytest.approx(np.exp(losses.mean() + np.array([-margin, margin])))
    assert max(chunk.index for chunk in report.chunk_losses) > 21


@pytest.mark.parametrize(
    ("degrees", "published"), [(1, 12.706), (8, 2.306), (9, 2.262), (29, 2.045), (120, 1.980)]
)
def test_students_quantile_matches_the_tables(degrees, published):
    assert t_quantile(degrees) == pytest.approx(published, abs=5e-4)


def test_a_whole_shuffled_run_ends_on_the_plain_figure(tiny, api, story):
    plain, first, again, other = (
        perplexity(api(tiny.llama), story, context=32, shuffle=seed is not None, seed=seed)
        for seed in (None, 1, 1, 2)
    )

    assert first == again
    assert len({tuple(report.chunk_losses) for report in (plain, first, other)}) == 3
    assert first.interval == other.interval == (plain.perplexity, plain.perplexity)
    assert plain.interval is None


def test_precision_stops_at_the_first_interval_that_is_narrow_enough(tiny, api, story):
    estimates = []
    report = perplexity(
        api(tiny.llama), story, context=16, precision=0.2, on_chunk=estimates.append
    )

    reach = [each.interval[1] / each.perplexity - 1 for each in estimates[MIN_CHUNKS - 1 :]]
    assert reach[-1] <= 0.2 < min(reach[:-1])
    assert report.precision_reached and report.chunks == len(estimates) < report.total_chunks
    assert estimates[MIN_CHUNKS].expected_chunks == pytest.approx(report.chunks, rel=0.3)
    assert perplexity(api(tiny.llama), story, context=16, precision=0.99).chunks == MIN_CHUNKS


def test_a_precision_that_was_not_reached_is_said_so(tiny, story_file):
    flags = ("-c", 16, "-t", 1, "--precision", "1%", "--chunks", 40)
    outcome = cli.run("perplexity", "-m", tiny.llama, "-f", story_file, *flags)

    assert "40 chunks, short of that precision" in outcome.err
    assert "(95% interval)" in outcome.out and "40 of 125, shuffled with seed 0" in outcome.out
