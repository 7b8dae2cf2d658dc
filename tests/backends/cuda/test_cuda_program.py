"""What the backend asks of the GPU, as an emulated one sees it."""

import gc
import runpy
import subprocess
import sys

import numpy as np
import pytest

import inferloom
from backends.cuda.emulation.gpu import Queue
from inferloom._graph.planning import STATES
from inferloom.errors import BackendError
from inferloom.registry import discover
from inferloom.testing._trial import SIXTEEN_BITS, Trial
from inferloom_backend_kit import codebook
from support import cli
from support.adapters import random_adapter
from support.assets import ROOT
from support.conformance import CASES, every_use_of, every_weight_type
from support.programs import driving, evaluate, given
from support.tiny_models import tiny_llama, tiny_t5, write_gguf


def test_decode_replays_one_graph_while_the_cache_grows(gpu, monkeypatch):
    monkeypatch.setattr("inferloom_cuda._cache._SMALLEST_ALLOCATION", 1)
    with inferloom.load(tiny_llama(), backend="cuda", quantize="Q4_0") as model:
        assert gpu.calls.pop("compile")  # at load, and the total below has none
        model.generate([1], max_tokens=40, temperature=0, ignore_eos=True)
    # One plain run and one capture, of a lookup, five launches a layer, and four for the head.
    replays = gpu.calls.pop("graph")
    assert replays == 39
    assert gpu.calls.total() == 2 * (1 + 5 * 2 + 4)


def test_one_graph_serves_whichever_experts_are_chosen(gpu, rng):
    stack = rng.standard_normal((6, 5, 6), np.float32)
    x = given(np.eye(6, dtype=np.float32))  # token `t` chooses expert `t`, and reads column `t`
    routing = x.graph.route(x, inferloom.Route(used=1))
    y = x.graph.expert_linear(x, inferloom.Tensor.from_array("stack", stack), routing)

    with driving(y, backend="cuda") as driver:
        for token in range(6):
            product = driver.values(STATES, {"a": [token]})
            np.testing.assert_array_equal(product[0], stack[token, :, token])
    assert (gpu.calls["graph"], gpu.calls["route"]) == (5, 2)


def test_too_many_experts_are_refused(gpu):
    x = given(np.zeros((1, 2049), np.float32))
    with pytest.raises(BackendError, match=r"up to 2,048 experts.* has 2,049"):
        evaluate(x.graph.route(x, inferloom.Route(used=1)).weights, 1, backend="cuda")


@pytest.mark.parametrize(
    ("rows", "kernel"),
    [
        (1, "vector"),
        (2, "narrow_tiles"),
        (16, "narrow_tiles"),
        (33, "wide_tiles"),
        (128, "wide_tiles"),
    ],
)
def test_up_to_128_rows_read_the_weights_as_stored_in_one_graph(gpu, rows, kernel):
    with inferloom.load(tiny_llama(layers=1), backend="cuda", quantize="Q4_0") as model:
        for _ in range(3):
            model.logits([5] * rows)
    products = {name for name in gpu.calls if name.startswith(("multiply", "gemm"))}
    assert (products, gpu.calls["graph"]) == ({f"multiply_{kernel}"}, 2)


@pytest.mark.parametrize(
    ("type_name", "major", "is_copied"),
    [("Q4_0", 8, True), ("F16", 8, False), ("BF16", 8, False), ("BF16", 7, True)],
)
def test_longer_steps_go_through_cublas(gpu, type_name, major, is_copied):
    gpu.properties.update(major=major, minor=5)
    CASES[f"weights/{type_name}/long_step"].run("cuda")
    assert gpu.calls["gemmEx"] == 1
    assert bool(gpu.calls["to_halves"]) == is_copied


def test_a_long_step_is_bound_once_too(gpu, monkeypatch):
    with inferloom.load(tiny_llama(layers=1), backend="cuda") as model:
        first = model.logits([5] * 130)
        monkeypatch.setattr("inferloom_cuda._device.Device.bind", None)
        np.testing.assert_array_equal(model.logits([5] * 130), first)


def test_only_a_sequence_that_needs_whole_rows_fetches_them(gpu):
    checkpoint, row_bytes = tiny_llama(layers=1, vocabulary_size=4000), 4 * 4000
    usual = {"max_tokens": 3, "seed": 1, "ignore_eos": True}
    options = [usual, usual | {"temperature": 0}, usual | {"logprobs": 2}, usual]
    with inferloom.load(checkpoint, backend="cuda") as model:
        alone = [model.generate([1, 2], **each) for each in options]
        gpu.copied.clear()
        model.generate([[1, 2]] * 4, **usual)
        assert gpu.copied["to host"] < row_bytes / 3

        gpu.copied.clear()
        together = model.generate([model.prepare([1, 2], **each) for each in options])
    assert 3 * row_bytes < gpu.copied["to host"] < 3.5 * row_bytes
    assert not gpu.copied["pageable"]
    assert [each.tokens for each in together] == [each.tokens for each in alone]


def test_bench_profiles_each_kernel(gpu, tmp_path):
    path = write_gguf(tiny_llama(vocabulary=True), tmp_path / "model.gguf")
    gpu.total_bytes = 64 << 20
    flags = ("--backend", "cuda", "--quantize", "Q8_0", "--profile", "--json", "-r", 1)
    (record,) = cli.run("bench", "-m", path, "-p", 8, "-n", 4, *flags).records
    ops = {op["name"]: op for op in record["decode_profile"]}
    assert ops["attend_shares"]["calls"] == 2 * (1 + 4)
    products = [op for name, op in ops.items() if name.startswith("multiply_vector Q8_0")]
    assert products and all(op["weight_bytes"] for op in products)
    assert min(op["seconds"] for op in ops.values()) > 0 < record["read_bandwidth"]


def test_few_graphs_are_kept(gpu, monkeypatch):
    monkeypatch.setattr("inferloom_cuda._program._MOST_SHAPES", 2)
    table = np.arange(40, dtype=np.float32).reshape(10, 4)

    with driving(given(table) * 2.0, backend="cuda") as driver:

        def launches_kernels(rows):
            """A step that replays a graph launches none itself."""
            gpu.calls.clear()
            np.testing.assert_array_equal(
                driver.values(STATES, {"a": range(rows)}), 2 * table[:rows]
            )
            return set(gpu.calls) != {"graph"}

        # The largest comes first, so that the workspace never moves, which would drop all graphs.
        for rows in (3, 2):
            assert [launches_kernels(rows) for _ in range(3)] == [True, True, False]
        assert not launches_kernels(3)
        assert launches_kernels(1)  # a third shape evicts the least recently used
        assert not launches_kernels(3)
        assert launches_kernels(2)


def test_no_count_of_rows_reaches_y_or_z(gpu, monkeypatch):
    checkpoint = tiny_t5(layers=1, decoder_layers=1, heads=1, context=70_000)
    options = {"backend": "cuda", "quantize": "Q8_0", "step_tokens": 70_000}
    with inferloom.load(checkpoint, **options) as model:
        gpu.grids.clear()
        # Launches are checked as they are queued, so this many need not be run.
        monkeypatch.setattr(Queue, "drain", lambda queue: queue.pending.clear())
        model.logits([0] * 66_000, source=[1] * 66_000)
    assert max(x for x, _, _ in gpu.grids) > 65_535
    assert max(max(y, z) for _, y, z in gpu.grids) <= 32


def test_weights_stay_quantized_and_closing_frees_everything(gpu):
    checkpoint = tiny_llama(width=256, feed_forward=512, tied=True)
    with inferloom.load(checkpoint, backend="cuda", quantize="Q4_0") as model:
        assert gpu.used_bytes == pytest.approx(model.info.weight_bytes, rel=0.02)
        model.logits([5] * 130)
    assert gpu.used_bytes == 0 and not gpu.pinned


@pytest.mark.parametrize("only", [r"blk\..*", r".*attn_[qv]\..*"])
def test_routines_that_join_matrices_otherwise_share_them(gpu, only):
    """With an adapter, gate and up are not fused, and q, k and v come in another order."""
    base = tiny_llama(width=256, feed_forward=1024, layers=1)
    adapter, changed = random_adapter(base, only=only)
    with inferloom.load(base, backend="cuda", adapters={"a": adapter}) as model:
        adapter_bytes = 2 * 16 * 4 * sum(max(t.shape) for t in adapter.tensors.values())
        assert gpu.used_bytes < 1.01 * model.info.weight_bytes + adapter_bytes
        logits = model.logits([1, 2, 3], adapter="a")
    with inferloom.load(changed, backend="numpy") as model:
        np.testing.assert_allclose(logits, model.logits([1, 2, 3]), atol=0.01)


@every_weight_type
def test_weights_keep_their_stored_size(gpu, weight_type, caplog):
    value, stored_bytes = every_use_of(weight_type, columns=4096)
    entries = codebook(weight_type.name)
    with driving(value, backend="cuda"):
        assert gpu.used_bytes == stored_bytes + (0 if entries is None else entries.nbytes)
    assert not caplog.records


def test_weights_that_do_not_fit_are_an_error_with_both_sizes(gpu):
    checkpoint = tiny_llama(vocabulary_size=8192)
    inferloom.load(checkpoint, backend="cuda").close()
    gpu.total_bytes = 3 << 20
    with pytest.raises(BackendError, match=r"4.2 MiB are needed for the weights, and 3.0 of its 3"):
        inferloom.load(checkpoint, backend="cuda")
    gc.collect()
    assert gpu.used_bytes == 0


@pytest.mark.parametrize(
    ("room", "purpose"),
    [(1 << 20, "growing the cache"), (2100 << 10, "the values of a step"), (9 << 20, "cuBLAS")],
)
def test_a_step_that_does_not_fit_is_an_error_and_the_next_one_runs(gpu, room, purpose):
    with inferloom.load(tiny_llama(), backend="cuda") as model:
        gpu.total_bytes = gpu.used_bytes + room
        with pytest.raises(BackendError, match=f"out of memory.* needed for {purpose}.* are free"):
            model.logits([5] * 130)
        gpu.total_bytes = 1 << 30
        assert model.logits([5] * 130).shape == (130, 101)


def test_sizes_that_are_numpy_integers_make_no_address_a_float(gpu):
    trial = Trial("cuda", discover(), device=None, threads=1)
    g = inferloom.Graph()
    q, k, v = g.split(trial.random_input(g, 24), np.array([8, 8, 8]))
    sizes = dict(zip(("heads", "kv_heads", "head_size"), np.array([2, 2, 4]), strict=True))

    trial.compare_rows(g.attention(q, k, v, inferloom.Attention(**sizes)), SIXTEEN_BITS)


def test_another_device_can_be_chosen(gpu):
    gpu.count = 2
    CASES["step/changing_threads"].run("cuda", device="cuda:1")
    with inferloom.load(tiny_llama(), backend="cuda", device="1") as model:
        assert model.info.device == "cuda:1 (Emulated)"


def test_it_imports_nothing_from_torch():
    script = "import sys, inferloom_cuda._program; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_benchmark_runs(gpu, capsys):
    benchmark = runpy.run_path(ROOT / "benchmarks" / "gpu_decode.py")
    shape = benchmark["Shape"](layers=1, width=64, feed_forward=96, heads=2, kv_heads=1, tokens=50)
    benchmark["main"](["-p", "40", "-n", "4", "-r", "1", "--batch", "2"], shape)
    printed = capsys.readouterr().out
    assert "cuda:0 (Emulated), 64 GB/s" in printed
    assert "% of the bandwidth" in printed
    assert gpu.calls["graph"]
