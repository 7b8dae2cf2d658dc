"""Requests made from the server's own OpenAPI document, valid and not, never get a 500."""

import hypothesis
import pytest
from hypothesis import strategies as st

from support import serving
from support.fuzzing import fuzz_settings
from support.replies import INFILL_MARKERS, REPOSITORY_MARKERS, model_with

pytestmark = pytest.mark.reference

SETTINGS = fuzz_settings(12)

PATHS = {
    "/v1/chat/completions": "llama",
    "/v1/completions": "llama",
    "/v1/responses": "llama",
    "/v1/messages": "llama",
    "/v1/messages/count_tokens": "llama",
    "/completion": "t5",
    "/infill": "coder",
    "/apply-template": "llama",
    "/v1/embeddings": "bert",
    "/embedding": "bert",
    "/v1/rerank": "reranker",
    "/v1/classify": "classifier",
    "/tokenize": "llama",
    "/detokenize": "llama",
    "/health": None,
    "/v1/models": None,
    "/v1/models/{name}": None,
    "/props": None,
    "/metrics": None,
}


@pytest.fixture(scope="module")
def server(models):
    with (
        model_with(None, words=INFILL_MARKERS + REPOSITORY_MARKERS) as coder,
        serving.serve(models | {"coder": coder}) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def document(server):
    return server.get("/openapi.json").json()


def test_every_route_is_fuzzed_and_plugins_options_are_described(document):
    assert set(document["paths"]) == set(PATHS)
    fields = document["components"]["schemas"]["ChatBody"]["properties"]
    assert fields["script"]["description"] == "Tokens to say."


@pytest.mark.parametrize("path", PATHS)
def test_no_request_gets_a_500(server, document, path):
    import schemathesis

    (operation,) = schemathesis.openapi.from_dict(document)[path].values()
    modes = [operation.as_strategy(generation_mode=schemathesis.GenerationMode.POSITIVE)]
    if PATHS[path]:
        modes.append(operation.as_strategy(generation_mode=schemathesis.GenerationMode.NEGATIVE))

    @hypothesis.settings(SETTINGS, suppress_health_check=list(hypothesis.HealthCheck))
    @hypothesis.given(st.one_of(modes))
    def check(case):
        # A made-up model name would stop nearly every request at the door.
        if isinstance(case.body, dict):
            case.body |= {"model": PATHS[path], "n_predict": 3}
        response = case.call(base_url=server.url, timeout=server.timeout.read)
        assert response.status_code < 500, response.text

    check()


JSON = st.recursive(
    st.sampled_from([True, -1, 0, 3, 2**70, 0.5, 1e308, "", "a", "7", "top_k"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("a7", max_size=1), inner),
    max_leaves=3,
)


@hypothesis.settings(SETTINGS, max_examples=10 * SETTINGS.max_examples)
@hypothesis.given(st.data())
def test_an_odd_value_for_one_field_of_a_sound_request_gets_no_500(server, document, data):
    """Most of the requests above fail at their first field; these go deep."""
    tools = [{"function": {"name": "f"}}]
    path, body, name = data.draw(
        st.sampled_from(
            [
                ("/v1/chat/completions", {"messages": serving.HELLO, "tools": tools}, "ChatBody"),
                ("/v1/completions", {"prompt": "x", "echo": True}, "CompletionBody"),
                ("/completion", {"prompt": "x"}, "NativeCompletionBody"),
                ("/v1/responses", {"input": "x"}, "ResponsesBody"),
                ("/v1/messages", {"messages": serving.HELLO}, "MessagesBody"),
            ]
        )
    )
    fields = set(document["components"]["schemas"][name]["properties"]) - {"script"}
    odd = {data.draw(st.sampled_from(sorted(fields))): data.draw(JSON)}
    response = server.post(path, json=body | odd | {"n_predict": 3})
    assert response.status_code < 500 and "server_error" not in response.text
