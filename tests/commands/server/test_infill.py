import pytest

import inferloom
from support import serving
from support.replies import INFILL_MARKERS, REPOSITORY_MARKERS, model_with, script

GAP = {"input_prefix": "def f(", "input_suffix": "):", "n_predict": 9}
EXTRA = [{"filename": "a.py", "text": "x = '<|file_sep|>'"}]


def test_infill_lays_out_the_files_and_the_gap_and_ends_at_the_next_file():
    with (
        model_with(None, words=INFILL_MARKERS + REPOSITORY_MARKERS) as model,
        serving.serve({"m": model}) as server,
    ):
        said = script(model, "x<|file_sep|>next")
        answer = server.ok("/infill", **GAP, input_extra=EXTRA, prompt="a, ", script=said)
        *pieces, _ = server.events("/infill", **GAP, script=said)
        tokens = model.prepare("", suffix="", other_files={"a.py": EXTRA[0]["text"]}).tokens

    assert answer["prompt"] == (
        "<|repo_name|>myproject\n<|file_sep|>a.py\nx = '<|file_sep|>'<|file_sep|>filename\n"
        "<|fim_prefix|>def f(a, <|fim_suffix|>):<|fim_middle|>"
    )
    assert answer["content"] == "".join(each["content"] for each in pieces) == "x"
    assert tokens.count(said[-1]) == 2  # the one in the file stays text


def test_a_suffix_on_completions_gives_the_same_prompt():
    with model_with(None, words=INFILL_MARKERS) as model, serving.serve({"m": model}) as server:
        options = {"max_tokens": 9, "temperature": 0}
        filled = server.ok("/v1/completions", prompt="def f(", suffix="):", **options)
        marked = "<|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>"
        assert (
            filled["choices"][0]["text"]
            == model.generate(marked, parse_special=True, **options).text
        )
        assert "--- snippet ---" in server.ok("/infill", **GAP, input_extra=EXTRA)["prompt"]


def test_a_model_without_the_markers_says_so(server, llama):
    assert "cannot fill in the middle" in server.refusal("/infill", **GAP)
    assert server.ok("/v1/completions", prompt="a", suffix="", max_tokens=1)
    with pytest.raises(inferloom.InferloomError, match="other_files needs a suffix"):
        llama.generate("a", other_files={"a.py": ""})
