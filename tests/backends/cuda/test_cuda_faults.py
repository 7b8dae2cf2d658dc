"""What other threads, a full card and a failed one do to a model, on an emulated GPU."""

import threading
from unittest.mock import Mock

import pytest

import inferloom
from inferloom.errors import BackendError, ModelClosed
from support.tiny_models import tiny_llama

GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
OUT_OF_MEMORY, ILLEGAL_ADDRESS = 2, 700


@pytest.fixture
def model(gpu):
    with inferloom.load(tiny_llama(), backend="cuda") as model:
        yield model


@pytest.fixture(scope="module")
def expected():
    with inferloom.load(tiny_llama(), backend="numpy") as model:
        return model.generate([1], **GREEDY).tokens


def during_the_first_capture(gpu, monkeypatch, action):
    launch, actions = gpu.launch, [action]

    def interrupted(*arguments):
        if actions and gpu.queue.captured is not None:
            actions.pop()()
        launch(*arguments)

    monkeypatch.setattr(gpu, "launch", interrupted)


def test_a_step_whose_capture_is_spoilt_runs_plainly(gpu, model, expected, monkeypatch):
    during_the_first_capture(gpu, monkeypatch, gpu.synchronize)
    assert model.generate([1], **GREEDY).tokens == expected
    assert gpu.calls["graph"] == 4  # after a plain step and the spoilt one


def test_a_step_whose_graph_finds_no_memory_runs_plainly(gpu, model, expected, monkeypatch):
    import cupy

    error = cupy.cuda.runtime.CUDARuntimeError(OUT_OF_MEMORY)
    during_the_first_capture(gpu, monkeypatch, Mock(side_effect=error))
    assert model.generate([1], **GREEDY).tokens == expected
    assert gpu.calls["graph"] == 4


def test_graphs_leave_the_last_of_the_memory_to_steps(gpu, model, expected):
    gpu.total_bytes = gpu.used_bytes + (100 << 20)
    assert model.generate([1], **GREEDY).tokens == expected
    assert not gpu.calls["graph"]


def test_closing_another_model_waits_for_a_capture(gpu, model, expected, monkeypatch):
    other = inferloom.load(tiny_llama(), backend="cuda")
    other.logits([5] * 130)
    closing = threading.Thread(target=other.close)
    during_the_first_capture(gpu, monkeypatch, lambda: (closing.start(), closing.join(0.5)))

    assert model.generate([1], **GREEDY).tokens == expected

    closing.join()
    assert gpu.calls["graph"] == 5


def test_a_failed_gpu_closes_the_model(gpu, model):
    gpu.fault = ILLEGAL_ADDRESS
    with pytest.raises(ModelClosed, match=r"until the process ends.*illegal memory access"):
        model.logits([1])
    assert model.closed


def test_an_error_that_passes_fails_only_its_request(gpu, model, expected, monkeypatch):
    import cupy

    errors = [cupy.cuda.runtime.CUDARuntimeError(1)]
    (queue,) = gpu.queues.values()
    drain = queue.drain

    def fail_once():
        has_work = bool(queue.pending)
        drain()
        if has_work and errors:
            raise errors.pop()

    monkeypatch.setattr(queue, "drain", fail_once)
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
        model.logits([1])
    assert model.generate([1], **GREEDY).tokens == expected


def test_memory_that_cuda_lacks_for_itself_is_a_backend_error(gpu, model, monkeypatch):
    import cupy

    cublas, runtime = cupy.cuda.cublas, cupy.cuda.runtime
    monkeypatch.setattr(cublas, "create", Mock(side_effect=cublas.CUBLASError(3)))
    with pytest.raises(BackendError, match=r"out of memory.*ALLOC_FAILED.* are free"):
        model.logits([5] * 130)
    monkeypatch.setattr(cupy, "RawModule", Mock(side_effect=runtime.CUDARuntimeError(2)))
    with pytest.raises(BackendError, match="out of memory"):
        inferloom.load(tiny_llama(), backend="cuda")


def test_the_cache_may_take_what_the_card_has_free(gpu):
    gpu.total_bytes = 80 << 30
    with inferloom.load(tiny_llama(layers=2, kv_heads=2, head_size=16), backend="cuda") as model:
        token_bytes = 2 * 2 * 2 * 16 * 2
        assert 79 << 30 < model.stats.cache_tokens_limit * token_bytes < 80 << 30


def test_on_a_full_card_a_sequence_is_preempted_and_none_fails(gpu, monkeypatch):
    monkeypatch.setattr("inferloom_cuda._cache._SMALLEST_ALLOCATION", 1)
    prompts, options = [[1] * 30, [2] * 30], GREEDY | {"max_tokens": 4}
    with inferloom.load(tiny_llama(layers=1), backend="cuda") as model:
        alone = [model.generate(prompt, **options).tokens for prompt in prompts]
    with inferloom.load(tiny_llama(layers=1), backend="cuda") as model:
        model.generate(prompts, **options | {"max_tokens": 2})  # takes a page each, and buffers
        gpu.total_bytes = gpu.used_bytes

        assert [each.tokens for each in model.generate(prompts, **options)] == alone
        assert model.stats.preemptions
