"""Scripts written for llama-cpp-python run with only their import changed."""

import json

import numpy as np
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import inferloom
from inferloom_llama_cpp import Llama, LlamaGrammar, LogitsProcessorList, StoppingCriteriaList
from support import assets, llama_cpp
from support.adapters import random_adapter
from support.replies import tool
from support.serving import HELLO
from support.tiny_models import BOS, EOS, tiny_bert, tiny_llama, write_gguf


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_gguf(
        tiny_llama(vocabulary=True, context=1024), tmp_path_factory.mktemp("m") / "a.gguf"
    )


@pytest.fixture(scope="module")
def llm(path):
    made = Llama(str(path), n_ctx=0, n_threads=1, verbose=False)
    yield made
    made.close()


@pytest.mark.reference
def test_a_script_with_a_grammar_and_a_response_format_on_real_weights():
    llm = Llama(str(llama_cpp.gguf(assets.SMOLLM2, "Q8_0")), n_ctx=1024, n_gpu_layers=-1)
    grammar = LlamaGrammar.from_string('root ::= " " ("Paris" | "Rome") "."')
    schema = {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 20}},
        "required": ["city"],
        "additionalProperties": False,
    }

    output = llm("The capital of France is", grammar=grammar, top_k=1000, temperature=0)
    chat = llm.create_chat_completion(
        messages=[{"role": "user", "content": "Which city is the capital of France?"}],
        response_format={"type": "json_object", "schema": schema},
        temperature=0,
    )

    assert output["choices"][0]["text"] == " Paris."
    assert json.loads(chat["choices"][0]["message"]["content"]) == {"city": "Paris"}


def test_completions_equal_the_librarys_whole_or_streamed(llm, path):
    with inferloom.load(path) as model:
        expected = model.generate("Once", max_tokens=16, seed=3).text

    whole = llm("Once", seed=3)
    pieces = [
        each["choices"][0]["text"] for each in llm.create_completion("Once", seed=3, stream=True)
    ]
    echoed = llm("Once", seed=3, echo=True, logprobs=2, max_tokens=2)["choices"][0]

    assert Completion.model_validate(whole).choices[0].text == "".join(pieces) == expected
    assert whole["model"] == str(path) and whole["usage"]["prompt_tokens"] == 4
    assert echoed["text"].startswith("Once") and len(echoed["logprobs"]["tokens"]) == 6
    assert llm("x" * 1020, max_tokens=None, logit_bias={65: 100})["choices"][0]["text"] == "AAAA"


def test_a_models_seed_repeats_a_run_but_not_an_answer(path):
    runs = [
        [llm("a")["choices"][0]["text"] for _ in range(2)]
        for llm in (Llama(path, seed=1), Llama(path, seed=1))
    ]
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


def test_chat_with_tools_whole_or_streamed(llm):
    request = {"messages": HELLO, "tools": [tool("f", a={"const": 1})], "seed": 0}
    request["tool_choice"] = {"type": "function", "function": {"name": "f"}}

    whole = ChatCompletion.model_validate(llm.create_chat_completion(**request))
    events = map(
        ChatCompletionChunk.model_validate, llm.create_chat_completion(**request, stream=True)
    )

    (call,) = whole.choices[0].message.tool_calls
    pieces = [
        each.function.arguments
        for event in events
        for each in event.choices[0].delta.tool_calls or ()
    ]
    assert json.loads(call.function.arguments) == json.loads("".join(pieces)) == {"a": 1}


def test_processors_and_criteria_see_the_ids_so_far_and_every_logit(llm):
    def next_letter(input_ids, scores):
        assert len(scores) == llm.n_vocab()
        return np.where(np.arange(len(scores)) == input_ids[-1] + 1, 0, -np.inf)

    (choice,) = llm(
        "a",
        grammar=LlamaGrammar.from_string("root ::= [a-z]{9}"),
        logits_processor=LogitsProcessorList([next_letter]),
        stopping_criteria=StoppingCriteriaList(
            [lambda input_ids, logits: input_ids[-1] == ord("d")]
        ),
    )["choices"]

    assert (choice["text"], choice["finish_reason"]) == ("bcd", "stop")


def test_grammars_from_a_file_and_a_schema(llm, tmp_path):
    (tmp_path / "a.gbnf").write_bytes(b'\xef\xbb\xbfroot ::= "ok"\r\n')
    grammars = {
        "ok": LlamaGrammar.from_file(tmp_path / "a.gbnf"),
        "7": LlamaGrammar.from_json_schema('{"const": 7}'),
    }
    assert [llm("a", grammar=each)["choices"][0]["text"] for each in grammars.values()] == list(
        grammars
    )


def test_tokens_are_bytes_and_ids(llm):
    assert llm.tokenize("é</s>".encode(), special=True) == [0xC3, 0xA9, EOS]
    assert (
        llm.detokenize([BOS, 0xC3, EOS]) == b"\xc3"
        and llm.detokenize([EOS], special=True) == b"</s>"
    )
    assert (llm.token_bos(), llm.token_eos(), llm.token_nl(), llm.n_ctx()) == (BOS, EOS, 10, 1024)
    assert llm.metadata["general.architecture"] == "llama"


def test_embeddings_are_not_normalized_unless_asked(tmp_path):
    path = write_gguf(tiny_bert(vocabulary=True), tmp_path / "bert.gguf")
    llm = Llama(path, embedding=True)
    with inferloom.load(path) as model:
        expected = model.embed(["a", "bc"], normalize=False)

    answer = CreateEmbeddingResponse.model_validate(llm.create_embedding(["a", "bc"]))

    assert [each.embedding for each in answer.data] == expected.tolist()
    assert np.linalg.norm(llm.embed("a" * 999, normalize=True)) == pytest.approx(1)
    assert np.shape(Llama(path, pooling_type=0).embed("bc")) == (
        answer.usage.prompt_tokens // 2 + 1,
        llm.n_embd(),
    )


def test_lora_path_applies_an_adapter(tmp_path):
    base = tiny_llama(vocabulary=True)
    models = (base, *random_adapter(base))
    plain, adapter, merged = (write_gguf(x, tmp_path / f"{i}.gguf") for i, x in enumerate(models))
    texts = [
        each("a", max_tokens=8, temperature=0)["choices"][0]["text"]
        for each in (Llama(plain, lora_path=adapter), Llama(merged), Llama(plain))
    ]
    assert texts[0] == texts[1] != texts[2]


def test_what_it_lacks_is_an_error_by_name(llm, path):
    for keywords in ({"lora_scale": 0.5}, {"chat_format": "alpaca"}, {"type_k": 3}, {"colour": 1}):
        with pytest.raises(
            ValueError, match=f"does not support llama-cpp-python's {min(keywords)}="
        ):
            Llama(path, **keywords)
    with pytest.raises(ValueError, match="functions="):
        llm.create_chat_completion(HELLO, functions=[{"name": "f"}])
    with pytest.raises(AttributeError, match=r"Llama\.save_state"):
        llm.save_state()
    with pytest.raises(ValueError, match="does not exist"):
        Llama("acme/tiny")
