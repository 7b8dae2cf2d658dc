import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

import inferloom
from inferloom.errors import ContextOverflow
from support import tiny_models
from support.references import log_softmax

pytestmark = pytest.mark.reference

QUESTIONS = [
    {"question": "Snow is", "choices": ["white", "warm", "loud"], "label": 0},
    {"question": "Two and two make", "choices": ["five", "four", "soup"], "label": 1},
    {
        "question": "A long question goes on and on past the context",
        "choices": ["a", "b"],
        "label": 1,
    },
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6, "do_sample": False},
        "doc_to_target": "question",
    },
    "read": {"output_type": "loglikelihood_rolling", "doc_to_target": "question"},
}
EVALUATE = """
import json, sys
import inferloom_perplexity.harness, lm_eval, lm_eval.api.registry, lm_eval.tasks
model = lm_eval.api.registry.get_model("inferloom").create_from_arg_string(
    sys.argv[1], {"device": "cuda:0", "batch_size": 1}
)
tasks = lm_eval.tasks.TaskManager(include_path=".", include_defaults=False).load(sys.argv[2:])
print(json.dumps(lm_eval.evaluate(model, tasks, bootstrap_iters=0)["samples"], default=str))
"""


def logprob(model, context, continuation):
    """From logits, with the start cut off where a context of 32 is too short."""
    ids = [*context, *continuation][-33:]
    rows = log_softmax(model.logits(ids[:-1]))[-len(continuation) :]
    return rows[range(len(continuation)), list(continuation)].sum()


@pytest.fixture
def run_python(tmp_path):
    """Runs Python offline, in a folder that holds the tasks."""
    data = tmp_path / "questions.jsonl"
    data.write_text("\n".join(map(json.dumps, QUESTIONS)))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    common |= {"test_split": "test", "doc_to_text": "question", "doc_to_target": "label"}
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))
    offline = {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}

    def run(*arguments):
        command, environment = [sys.executable, *arguments], os.environ | offline
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return done

    return run


@pytest.mark.slow  # it reads thousands of built-in tasks first
def test_the_harness_command_knows_the_model(tiny, run_python):
    flags = ("--model", "inferloom", "--model_args", f"model={tiny.llama},threads=1")
    done = run_python("-m", "inferloom_perplexity.harness", *flags, "--tasks", "choose.yaml")

    assert re.search(r"\|choose *\|.*\|acc", done.stdout)


def test_the_harness_runs_local_tasks_of_each_kind(tiny, api, run_python):
    done = run_python("-c", EVALUATE, f"model={tiny.llama},context=32,threads=1", *TASKS)

    assert done.stderr.count("lose their start") == 1
    model, samples = api(tiny.llama), json.loads(done.stdout)
    for asked, chosen, written, read in zip(QUESTIONS, *map(samples.get, TASKS), strict=True):
        question = asked["question"].encode()
        expected = [logprob(model, question, f" {each}".encode()) for each in asked["choices"]]
        scores = [float(score) for score, _ in chosen["filtered_resps"]]
        assert scores == pytest.approx(expected, rel=1e-5)
        assert chosen["acc"] == (expected.index(max(expected)) == asked["label"])

        greedy = model.generate(list(question[-26:]), temperature=0, max_tokens=6, stop=["\n"])
        assert written["filtered_resps"] == [greedy.text]

        whole = logprob(model, [tiny_models.BOS], question[:32])
        whole += logprob(model, question[:32], question[32:]) if question[32:] else 0
        assert float(read["filtered_resps"][0]) == pytest.approx(whole, rel=1e-5)


def test_an_encoder_decoder_and_the_edges_of_a_request(tiny, api):
    from inferloom_perplexity.harness import InferloomLM

    def requests(*arguments):
        return [SimpleNamespace(args=each) for each in arguments]

    t5 = api(tiny.t5)
    expected = t5.score("a question", "an answer")
    assert InferloomLM(t5).loglikelihood(
        requests(("nothing", ""), ("a question", "an answer"))
    ) == [
        (0.0, True),
        (pytest.approx(expected.logprob), expected.is_greedy),
    ]
    assert InferloomLM(t5).generate_until(requests(("a question", {"max_gen_toks": 4}))) == [
        t5.generate("a question", max_tokens=4).text
    ]
    with pytest.raises(ContextOverflow, match="answer alone fills the context"):
        InferloomLM(api(tiny.llama)).loglikelihood(requests(("a", "b" * 257)))
    with pytest.raises(inferloom.InferloomError, match="cannot change a loaded model"):
        InferloomLM(t5, threads=2)
