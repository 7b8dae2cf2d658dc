import pytest

from support import serving
from support.serving import HELLO, error_of, saying
from support.tiny_models import CHAT_TEMPLATE, TURN_START
from support.waiting import wait_for


def test_models_are_listed_and_chosen_by_name(client, server):
    names = [model.id for model in client.models.list()]
    assert names == ["llama", "t5", "bert", "reranker", "classifier"]
    assert client.models.retrieve("bert").meta["n_embd"] == 64
    assert server.ok("/completion", model="tiny-t5", prompt="x", n_predict=1)["model"] == "t5"
    assert server.ok("/v1/embeddings", input="x")["model"] == "bert"


@pytest.mark.parametrize("name", ["lama", "/no/such/model.gguf", "owner/repository"])
def test_a_request_can_name_only_what_is_served(server, name):
    message = server.refusal("/v1/chat/completions", 404, model=name, messages=HELLO)
    assert "llama, t5, bert, reranker" in message


def test_one_model_answers_to_any_name(llama):
    with serving.serve({"org/only": llama}) as server:
        answer = server.ok("/v1/chat/completions", model="gpt-4o", messages=HELLO, max_tokens=1)
        assert answer["model"] == server.get("/v1/models/org/only").json()["id"] == "org/only"


def test_props(server, llama):
    props = server.get("/props").json()
    assert props["default_generation_settings"]["n_ctx"] == 2048
    assert props["default_generation_settings"]["params"]["top_k"] == 40
    assert props["total_slots"] == llama.info.parallel
    assert (props["bos_token"], props["eos_token"]) == ("<s>", "</s>")
    assert props["chat_template"] == CHAT_TEMPLATE
    assert server.get("/props?model=bert").json()["model_path"] == "tiny-bert"


def test_tokenize_and_back(server):
    text = "<|im_start|>aé"
    ids = [TURN_START, *"aé".encode()]
    assert server.ok("/tokenize", content=text) == {"tokens": ids}
    assert server.ok("/tokenize", content=text, parse_special=False)["tokens"] == [*text.encode()]
    pieces = server.ok("/tokenize", content=text, with_pieces=True)["tokens"]
    assert [each["piece"] for each in pieces] == ["<|im_start|>", "a", [0xC3], [0xA9]]
    assert server.ok("/detokenize", tokens=ids) == {"content": text}
    assert "out of range" in server.refusal("/detokenize", tokens=[-1])


def test_health_while_loading_and_after_an_engine_stops():
    with serving.serve({}) as server:
        assert error_of(server.get("/health"), 503) == "Loading model"
        server.refusal("/completion", 503, prompt="x")
    with serving.serve_watched() as server:
        assert server.get("/v1/health").json() == {"status": "ok"}
        server.model.close()
        assert "has stopped" in error_of(server.get("/health"), 503)
        server.refusal("/completion", 503, prompt="x")


def test_metrics_count_what_was_served():
    with serving.serve_watched() as server:
        server.ok("/completion", prompt="12345", script=saying("abc"))
        server.events("/v1/completions", prompt="67", script=saying("d"), n=2)
        server.refusal("/completion", prompt="")
        server.get("/no/such/route")
        wait_for(lambda: server.model.stats.running == server.service.in_progress == 0)
        idle = server.metrics()
        server.watch.gate.clear()
        server.watch.entered.clear()
        with server.begin("/completion", {"prompt": "held"}):
            wait_for(server.watch.entered.is_set)
            busy = server.metrics()

    assert idle["llamacpp:prompt_tokens_total"] == 7
    assert idle["llamacpp:tokens_predicted_total"] == 5
    assert idle["llamacpp:n_decode_total"] == 6
    assert idle["llamacpp:n_busy_slots_per_decode"] == pytest.approx(7 / 6)
    assert idle["llamacpp:n_tokens_max"] == 8
    for name in ("prompt", "predicted"):
        assert idle[f"llamacpp:{name}_tokens_seconds"] > 0
    assert idle["inferloom:first_token_seconds_count", "watched"] == 2
    assert idle["inferloom:request_seconds_count", "/completion", "400"] == 1
    assert idle["inferloom:request_seconds_count", "none", "404"] == 1
    assert [each["llamacpp:requests_processing"] for each in (idle, busy)] == [0, 1]
    used = "inferloom:cache_tokens_used", "watched"
    assert idle[used] == 0 < busy[used]
