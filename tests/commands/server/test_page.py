import json
import re

import numpy as np
import pytest

from support import browser, serving
from support.serving import saying, wait_for

pytestmark = pytest.mark.reference

# A browser on a busy machine is slow.
PATIENCE_MILLISECONDS = 120_000


def expect(locator):
    from playwright import sync_api

    sync_api.expect.set_options(timeout=PATIENCE_MILLISECONDS)
    return sync_api.expect(locator)


@pytest.fixture(scope="module")
def tab():
    with browser.chromium() as chromium:
        page = chromium.new_page()
        page.set_default_timeout(PATIENCE_MILLISECONDS)
        yield page


@pytest.fixture
def visit(tab):
    """Open a server's page. It may raise no error, and ask no other host for anything."""
    urls, errors = [], []
    listeners = {
        "request": lambda each: urls.append(each.url),
        "pageerror": lambda each: errors.append(each),
    }
    visited = []

    def open_page(server, width=1100):
        visited.append(server.url)
        tab.set_viewport_size({"width": width, "height": 700})
        tab.goto(server.url)
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_page
    tab.goto("about:blank")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert errors == []
    assert all(url.startswith(tuple(visited)) for url in urls)


def send(page, text):
    """Return the body that the page sends."""
    page.get_by_label("Message", exact=True).fill(text)
    with page.expect_request("**/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def test_a_chat_keeps_its_history_and_markup_stays_text(visit, llama):
    markup = '<img src=x onerror="throw 1"> <b>ß🚀</b>' + "W" * 80
    with serving.serve({"<i>m</i>": llama}, defaults={"script": saying(markup)}) as server:
        page = visit(server, width=360)
        send(page, "<script>throw 1</script>")
        expect(page.locator(".figures")).to_have_text(re.compile(r"^123 tokens · [\d.]+ tokens/s$"))
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        second = send(page, "More")
        expect(page.locator(".answer")).to_have_text([markup, markup])

    contents = [message["content"] for message in second["messages"]]
    assert contents == ["<script>throw 1</script>", markup, "More"]
    assert page.locator("body img, body b, body i, body script").count() == 0
    assert page.evaluate("[document.body, turns].every(box => box.scrollWidth <= 360)")


def test_an_answer_streams_and_stop_frees_its_work(visit):
    with serving.serve_watched(defaults={"script": saying("a" * 4000)}) as server:
        page = visit(server)
        page.get_by_label("Max tokens").fill("4000")
        server.watch.last_free_step = 3
        send(page, "Go")
        expect(page.locator(".answer")).to_have_text("aaa")

        page.get_by_role("button", name="Stop").click()

        expect(page.locator(".figures")).to_contain_text("stopped")
        wait_for(lambda: server.model.stats.cache_tokens_used == 0)


def test_the_schema_and_grammar_box(visit, server):
    page = visit(server)
    box = page.get_by_label("Schema or grammar")
    page.get_by_label("Output").select_option("JSON Schema")
    box.fill('{"type": "array", "uniqueItems": true}')
    send(page, "A list")
    expect(page.get_by_role("status")).to_contain_text("uniqueItems")
    expect(page.get_by_label("Message", exact=True)).to_have_value("A list")

    box.fill(json.dumps({"const": 42}))
    send(page, "A number")
    expect(page.locator(".figures")).to_contain_text("tokens/s")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.get_by_label("Output").select_option("GBNF grammar")
    send(page, "Well?")
    expect(page.locator(".answer")).to_have_text(["42", re.compile(r"^(Yes|No)\.$")])


def test_each_kind_of_model_gets_its_view(visit, server, models):
    page = visit(server)
    page.get_by_label("Model", exact=True).select_option("t5")
    page.get_by_label("Max tokens").fill("3")
    assert send(page, "Hi")["prompt"] == "translate English to German: Hi"
    expect(page.locator(".figures")).to_contain_text("cut at the limit")

    texts = ["plum", "pear", "tea"]
    vectors = models["bert"].embed(["pear", *texts], normalize=True)
    ranked = models["reranker"].rerank("pear", texts)
    expected = {
        "bert": dict(zip(texts, vectors[1:] @ vectors[0], strict=True)),
        "reranker": {texts[each.index]: each.score for each in ranked},
    }
    for name, scores in expected.items():
        page.get_by_label("Model", exact=True).select_option(name)
        page.get_by_label("Query").fill("pear")
        page.get_by_label("Texts").fill("\n\n".join(texts))
        page.get_by_role("button", name="Compare").click()
        order = sorted(scores, key=scores.get, reverse=True)
        expect(page.locator("#ranking span")).to_have_text(order)
        shown = list(map(float, page.locator("#ranking output").all_inner_texts()))
        np.testing.assert_allclose(shown, [scores[text] for text in order], atol=1e-3)


def test_it_asks_for_the_key(visit, llama):
    with serving.serve(
        {"m": llama}, api_keys=("key",), defaults={"script": saying("ok")}
    ) as server:
        page = visit(server)
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_have_text("That key is wrong.")
        page.get_by_label("API key").fill("key")
        page.keyboard.press("Enter")
        send(page, "Hi")
        expect(page.locator(".answer")).to_have_text("ok")


def test_it_can_be_turned_off(llama):
    with serving.serve({"m": llama}, page=False) as server:
        serving.error_of(server.get("/"), 404)
