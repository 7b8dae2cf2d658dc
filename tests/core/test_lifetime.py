"""Work stops when its caller goes away, and a model is a good guest in someone else's program."""

import _thread
import asyncio
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import inferloom
from inferloom.errors import BackendError, InvalidInput, ModelClosed
from support.tiny_models import tiny_bert, tiny_llama, write_gguf

LONG = 100_000


@pytest.fixture
def endless(load):
    return load(tiny_llama(context=LONG))


@pytest.mark.parametrize("leave", ["close", "drop", "exit"])
def test_leaving_a_stream_cancels_it(endless, becomes_idle, leave):
    stream = endless.stream([1, 2])
    next(stream)
    if leave == "close":
        stream.close()
        assert list(stream) == []
    elif leave == "exit":
        with stream:
            pass
    else:
        del stream

    assert becomes_idle(endless)
    assert len(endless.generate([1], max_tokens=2).tokens) == 2


def test_leaving_each_cancels_what_ran_ahead(load, becomes_idle):
    model = load(tiny_llama(context=LONG))
    results = model.generate_each([[], [1], [2]], errors="return")
    assert next(results).error is not None
    results.close()

    assert becomes_idle(model)


def test_cancelling_aborts_the_step_that_is_running(model, watch, becomes_idle):
    watch.gate.clear()
    stream = model.stream("abc")
    assert watch.entered.wait(120)
    stream.close()

    assert becomes_idle(model)


def test_ctrl_c_stops_the_answer_and_leaves_the_model_usable(endless, watch, becomes_idle):
    def interrupt():
        watch.entered.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        endless.generate([1, 2])

    assert becomes_idle(endless)
    assert len(endless.generate([1], max_tokens=2).tokens) == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.generate([1, 2]),
        lambda model: next(model.stream([1, 2])),
        lambda model: next(model.generate_each([[1, 2]])),
        lambda model: next(model.logit_slices([1, 2])),
    ],
)
def test_ctrl_c_that_wakes_no_thread_as_on_windows_stops_a_step(model, watch, becomes_idle, call):
    def interrupt():
        watch.entered.wait()
        _thread.interrupt_main()

    watch.gate.clear()
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        call(model)

    assert becomes_idle(model)


def test_a_failed_step_fails_its_requests_only(model, watch, becomes_idle):
    watch.failure = MemoryError("no room")
    with pytest.raises(BackendError, match="Out of memory: no room"):
        model.generate(["a", "b"])
    watch.failure = None

    assert becomes_idle(model)
    assert model.generate("a", max_tokens=1, ignore_eos=True).tokens


def test_closing_fails_running_work_and_later_calls(endless, watch):
    stream = endless.stream([1])
    next(stream)
    endless.close()

    assert watch.closed
    with pytest.raises(ModelClosed):
        list(stream)
    with pytest.raises(ModelClosed, match="is closed"):
        endless.generate([1])


def test_a_dropped_model_closes_itself_but_not_under_its_stream(watch):
    stream = inferloom.load(tiny_llama(), backend="watched", plugins=[watch]).stream([1])
    gc.collect()
    assert len(list(stream)) == 255

    del stream
    assert watch.closed


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_four_threads_get_the_answers_that_they_get_in_turn(load, backend):
    model = load(backend=backend)

    def answer(seed):
        return model.generate(f"prompt {seed}" * (seed + 1), seed=seed, max_tokens=30)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(8))) == [answer(seed) for seed in range(8)]


def test_the_asynchronous_forms_agree_with_the_plain_ones(load):
    model, ranker = load(), load(tiny_bert(reranker=True, vocabulary=True))
    options = {"seed": 1, "max_tokens": 6}
    messages = [{"role": "user", "content": "Hi"}]

    async def use():
        assert await model.agenerate(["a", "b"], **options) == model.generate(["a", "b"], **options)
        assert await model.achat(messages, **options) == model.chat(messages, **options)
        chunks = [chunk async for chunk in await model.astream("a", **options)]
        assert chunks == list(model.stream("a", **options))
        np.testing.assert_array_equal(await model.aembed(["a", "b"]), model.embed(["a", "b"]))
        assert await ranker.arerank("q", ["a", "b"]) == ranker.rerank("q", ["a", "b"])
        with pytest.raises(InvalidInput, match="empty"):
            await model.astream("")

    asyncio.run(use())


def test_slow_preparation_holds_up_neither_other_calls_nor_the_loops_own_threads(model):
    entered, let_go = threading.Semaphore(0), threading.Event()

    def slow_prompts():
        entered.release()
        assert let_go.wait(120)
        yield [1]

    async def use():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        slow = asyncio.gather(*(model.agenerate(slow_prompts(), max_tokens=1) for _ in range(6)))
        try:
            async with asyncio.timeout(60):
                for _ in range(6):
                    await asyncio.to_thread(entered.acquire)
                quick = await model.agenerate([1], max_tokens=1, ignore_eos=True)
        finally:
            let_go.set()
        assert len(quick.tokens) == 1 and len(await slow) == 6

    asyncio.run(use())


def test_cancelling_a_coroutine_cancels_its_work(endless, watch, becomes_idle):
    async def give_up():
        task = asyncio.create_task(endless.agenerate([1]))
        await asyncio.to_thread(watch.entered.wait)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(give_up())

    assert becomes_idle(endless)


def test_a_model_cannot_be_sent_to_another_process(model):
    with pytest.raises(InvalidInput, match="Load it in the other process"):
        pickle.dumps(model)


def run_program(source, *arguments):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", source, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_gguf(tiny_llama(vocabulary=True), tmp_path_factory.mktemp("model") / "tiny.gguf")


def test_import_and_plugin_discovery_load_nothing_heavy():
    done = run_program(
        "import sys, inferloom.registry; inferloom.registry.discover(); print(*sys.modules)"
    )

    heavy = {"torch", "cupy", "fastapi", "ray", "gguf", "jinja2", "huggingface_hub", "tokenizers"}
    heavy |= {"click", "tqdm", "inferloom._engine", "inferloom_command_kit"}
    assert "inferloom_llama" in done.stdout.split()
    assert not heavy & set(done.stdout.split())


def test_the_library_leaves_the_output_streams_alone(path):
    program = """
import sys, threading, time, inferloom
def count():
    for number in range(1, 201):
        print(number)
        time.sleep(0.002)
counter = threading.Thread(target=count)
counter.start()
inferloom.load(sys.argv[1]).generate("a", max_tokens=20)
counter.join()
"""
    done = run_program(program, path)

    assert done.stdout.split() == [str(number) for number in range(1, 201)]
    assert (done.stderr, done.returncode) == ("", 0)


def test_a_program_can_end_while_a_stream_runs(path):
    done = run_program(
        "import sys, inferloom; s = inferloom.load(sys.argv[1]).stream('a'); next(s)", path
    )

    assert (done.stderr, done.returncode) == ("", 0)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_forked_child_is_told_to_load_again_and_can(path):
    program = """
import os, sys, inferloom
model = inferloom.load(sys.argv[1], threads=2)
expected = model.generate("a", max_tokens=5, seed=0)
if os.fork() == 0:
    try:
        model.generate("a")
    except inferloom.InferloomError as error:
        print(error)
    print(inferloom.load(sys.argv[1], threads=2).generate("a", max_tokens=5, seed=0) == expected)
    sys.exit()
print(os.wait()[1], model.generate("a", max_tokens=5, seed=0) == expected)
"""
    lines = run_program(program, path).stdout.splitlines()

    assert "before a fork" in lines[0]
    assert lines[1:] == ["True", "0 True"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_and_closing_100_times_leaks_no_memory_thread_or_file(tmp_path):
    program = """
import gc, os, sys, inferloom
def use(times):
    for _ in range(times):
        with inferloom.load(sys.argv[1], threads=2) as model:
            model.generate("a", max_tokens=2)
    del model
    gc.collect()
    resident = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    mapped = open("/proc/self/maps").read().count(sys.argv[1])
    print(resident, len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), mapped)
use(10)
use(100)
"""
    checkpoint = tiny_llama(vocabulary=True, width=128, feed_forward=512)
    done = run_program(program, write_gguf(checkpoint, tmp_path / "2-megabytes.gguf"))

    before, after = ([int(n) for n in line.split()] for line in done.stdout.splitlines())
    assert after[1:] == before[1:]
    assert after[0] - before[0] < 8 << 20
