import json
import re
from pathlib import Path

import numpy as np
import pytest

from support import browser, replies, serving
from support.references import load
from support.serving import saying
from support.tiny_encoders import tiny_classifier
from support.tiny_models import tiny_llama, write_gguf
from support.waiting import wait_for

pytestmark = pytest.mark.reference

# A browser on a busy machine is slow.
PATIENCE_MILLISECONDS = 120_000


def expect(locator):
    from playwright import sync_api

    sync_api.expect.set_options(timeout=PATIENCE_MILLISECONDS)
    return sync_api.expect(locator)


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as started:
        yield started


@pytest.fixture
def visit(chromium):
    """Open a server's page. It may raise no error, and ask no other host for anything."""
    urls, errors, visited = [], [], []
    context = chromium.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(PATIENCE_MILLISECONDS)
    context.on("request", lambda each: urls.append(each.url))
    context.on("weberror", lambda each: errors.append(each.error))

    def open_page(server, width=1200):
        visited.append(server.url)
        tab = context.new_page()
        tab.set_viewport_size({"width": width, "height": 720})
        tab.goto(server.url)
        return tab

    yield open_page
    context.close()
    assert errors == []
    assert all(url.startswith(tuple(visited)) for url in urls)


@pytest.fixture(scope="module")
def scripted(models):
    """A model that always says "ok"."""
    with serving.serve({"llama": models["llama"]}, defaults={"script": saying("ok")}) as server:
        yield server


@pytest.fixture
def stalling():
    """A model whose long answer stops after "aaa", until its watch lets it go on."""
    with serving.serve_watched(defaults={"script": saying("a" * 4000)}) as server:
        server.watch.last_free_step = 3
        yield server


def box_of(page):
    return page.get_by_label("Message", exact=True)


def click(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def choose(page, model):
    page.get_by_label("Model", exact=True).select_option(model)


def finish(page):
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()


def ask(page, text):
    body = send(page, text)
    finish(page)
    return body


def contents(body):
    return [message["content"] for message in body["messages"]]


def send(page, text):
    """Return the body that the page sends."""
    box_of(page).fill(text)
    with page.expect_request("**/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def test_a_chat_keeps_its_history_and_markup_stays_text(visit, llama):
    markup = '<img src=x onerror="throw 1"> <b>ß🚀</b>' + "W" * 80
    with serving.serve({"<i>m</i>": llama}, defaults={"script": saying(markup)}) as server:
        page = visit(server, width=360)
        send(page, "<script>throw 1</script>")
        expect(page.locator(".figures")).to_have_text(re.compile(r"^123 tokens · [\d.]+ tokens/s$"))
        finish(page)
        second = send(page, "More")
        expect(page.locator(".answer")).to_have_text([markup, markup])

    assert contents(second) == ["<script>throw 1</script>", markup, "More"]
    assert page.locator("body img, body b, body i, body script").count() == 0
    assert page.evaluate("[document.body, turns].every(box => box.scrollWidth <= 360)")


@pytest.mark.parametrize("how", ["button", "key"])
def test_an_answer_streams_and_stop_frees_its_work(visit, stalling, how):
    page = visit(stalling)
    page.get_by_label("Max tokens").fill("4000")
    send(page, "Go")
    expect(page.locator(".answer")).to_have_text("aaa")

    click(page, "Stop") if how == "button" else page.keyboard.press("Escape")

    expect(box_of(page)).to_be_focused()
    expect(page.locator(".figures")).to_contain_text("stopped")
    wait_for(lambda: stalling.model.stats.cache_tokens_used == 0)


def test_the_schema_and_grammar_box(visit, server):
    page = visit(server)
    box = page.get_by_label("Schema or grammar")
    page.get_by_label("Output").select_option("JSON Schema")
    box.fill('{"type": "array", "uniqueItems": true}')
    send(page, "A list")
    expect(page.get_by_role("alert")).to_contain_text("uniqueItems")

    box.fill('{"const": 12345678901234567890}')
    click(page, "Ask again")
    expect(page.locator(".figures")).to_contain_text("tokens/s")
    finish(page)
    page.get_by_label("Output").select_option("GBNF grammar")
    send(page, "Well?")
    expect(page.locator(".answer")).to_have_text(
        ["12345678901234567890", re.compile(r"^(Yes|No)\.$")]
    )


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
        for wrong in ("wrong", "“key”", "ключ"):
            page.reload()
            page.get_by_label("API key").fill(wrong)
            page.keyboard.press("Enter")
            expect(page.get_by_role("status")).to_have_text("That key is wrong.")
        page.get_by_label("API key").fill("key")
        page.keyboard.press("Enter")
        send(page, "Hi")
        expect(page.locator(".answer")).to_have_text("ok")
        page.reload()
        expect(box_of(page)).to_be_focused()


def test_a_reload_brings_everything_back(visit, server):
    page = visit(server)
    expect(box_of(page)).to_be_focused()
    page.get_by_label("Max tokens").fill("3")
    page.get_by_label("System message").fill("Be brief.")
    ask(page, "First chat")
    click(page, "New chat")
    ask(page, "Second chat")
    answer = page.locator(".answer").text_content()
    choose(page, "t5")
    page.get_by_label("Task prefix").fill("summarize:")
    box_of(page).fill("A draft")

    page.reload()

    expect(page.get_by_label("Model", exact=True)).to_have_value("t5")
    expect(box_of(page)).to_have_value("A draft")
    for label, value in {
        "Max tokens": "3",
        "Task prefix": "summarize:",
        "System message": "Be brief.",
    }.items():
        expect(page.get_by_label(label)).to_have_value(value)
    assert page.locator(".answer").text_content() == answer
    expect(page.locator("#past button:first-child")).to_have_text(["Second chat", "First chat"])
    click(page, "First chat")
    expect(page.locator(".question")).to_have_text(["First chat"])


def test_a_reload_in_mid_answer_keeps_what_has_come(visit, stalling):
    page = visit(stalling)
    send(page, "Go")
    expect(page.locator(".answer")).to_have_text("aaa")
    page.reload()
    expect(page.locator(".answer")).to_have_text("aaa")
    expect(page.locator(".figures")).to_contain_text("stopped")


def test_what_version_1_stored_opens_and_what_is_newer_is_left_alone(visit, scripted):
    stored = json.loads(Path(__file__).with_name("page_storage_version_1.json").read_text())
    stored["inferloom / conversation newer"] = {"version": 2}
    page = visit(scripted)
    expect(box_of(page)).to_be_focused()
    page.evaluate(
        """stored => {
            sessionStorage.clear();
            for (const key in stored) localStorage.setItem(key, JSON.stringify(stored[key]));
        }""",
        stored,
    )
    page.reload()
    expect(page.get_by_role("status")).to_contain_text("newer version")
    expect(box_of(page)).to_have_value("A draft")
    assert contents(ask(page, "More")) == ["Be brief.", "Hello", "Good **day**", "More"]
    assert page.evaluate("localStorage['inferloom / conversation newer']") == '{"version":2}'


def test_two_tabs_keep_each_others_chats(visit, scripted):
    first = visit(scripted)
    ask(first, "One")
    second = visit(scripted)
    ask(second, "Two")
    expect(first.locator(".question")).to_have_text(["One", "Two"])
    click(second, "New chat")
    ask(second, "Three")
    assert contents(ask(first, "Four")) == ["One", "ok", "Two", "ok", "Four"]
    expect(second.locator("#past button:first-child")).to_have_text(["One", "Three"])


def test_a_full_storage_is_told(visit, scripted):
    page = visit(scripted)
    expect(box_of(page)).to_be_focused()
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new DOMException(); }; }")
    ask(page, "Hello")
    expect(page.get_by_role("status")).to_contain_text("a reload would lose this")


def test_no_click_loses_a_conversation(visit, server):
    page = visit(server)
    page.get_by_label("Max tokens").fill("3")
    box_of(page).fill("Hello")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".figures")).to_contain_text("tokens")
    finish(page)
    expect(box_of(page)).to_be_focused()
    for tab in ("Chat", "Complete", "Similarity", "Chat"):
        click(page, tab)
    for model in ("bert", "t5", "llama"):
        choose(page, model)
    expect(page.locator(".question")).to_have_text(["Hello"])

    click(page, "Delete Hello")
    expect(page.locator(".question")).to_have_count(0)
    click(page, "Undo")
    page.reload()
    expect(page.locator(".question")).to_have_text(["Hello"])


def test_a_chat_that_is_deleted_while_it_is_answered_out_of_sight_stays_deleted(visit, stalling):
    page = visit(stalling)
    send(page, "Go")
    expect(page.locator(".answer")).to_have_text("aaa")
    click(page, "New chat")
    click(page, "Delete Go")
    click(page, "Stop")
    finish(page)

    click(page, "New chat")  # draws the list again
    assert page.locator("#past li").count() == 0


def test_a_double_click_is_one_action(visit, stalling):
    page = visit(stalling)
    box_of(page).fill("Go")
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator(".answer")).to_have_text("aaa")
    expect(page.get_by_role("button", name="Stop")).to_be_enabled()

    box_of(page).fill("Next")
    page.get_by_role("button", name="Stop").dblclick()
    expect(page.locator(".figures")).to_contain_text("stopped")
    expect(box_of(page)).to_have_value("Next")
    assert page.locator(".question").count() == 1


MARKDOWN = """# Steps
3. **Warp** the `loom`
4. [Weave](http://other.invalid/a) ![cloth](http://other.invalid/b.png) [x](javascript:1)

```python
if a < b:
    print("<b>")
```

| a | b |
|--:|---|
| 1 | <i>2</i> |
"""


def test_markdown_is_shown_and_loads_nothing(visit, llama):
    with serving.serve({"m": llama}, defaults={"script": saying(MARKDOWN)}) as server:
        page = visit(server)
        ask(page, "Code and a list")
        answer = page.locator(".answer")
        assert answer.locator("ol[start='3'] li strong").inner_text() == "Warp"
        assert answer.locator("td").all_inner_texts() == ["1", "<i>2</i>"]
        assert "monospace" in answer.locator("pre code").evaluate("x => getComputedStyle(x).font")
        assert (
            "Weave (http://other.invalid/a) cloth (http://other.invalid/b.png)"
            in answer.inner_text()
        )
        assert answer.locator("a, img, i, b, [href], [src]").count() == 0

        answer.get_by_role("button", name="Copy").click()
        expect(answer.get_by_role("button")).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == 'if a < b:\n    print("<b>")'


def test_a_thought_is_folded_and_a_call_can_be_answered(visit):
    call = json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})
    said = f"<think>Which town?</think><tool_call>\n{call}\n</tool_call>"
    tools = [replies.tool("weather", city={"type": "string"})]
    with (
        replies.model_with("Qwen-Qwen3-0.6B") as model,
        serving.serve({"m": model}, defaults={"script": replies.script(model, said)}) as server,
    ):
        page = visit(server)
        page.get_by_label("Tools").fill(json.dumps(tools))
        ask(page, "Is it cold?")
        expect(page.get_by_text("Which town?")).to_be_hidden()
        page.get_by_text("Thought").click()
        expect(page.get_by_text("Which town?")).to_be_visible()
        expect(page.locator(".calls")).to_contain_text('Calls weatherCopy{"city": "Oslo"}')

        page.get_by_label("Result of weather").fill("Snow")
        with page.expect_request("**/completions") as sent:
            page.keyboard.press("Enter")
        _, called, result = sent.value.post_data_json["messages"]
    assert (result["content"], result["tool_call_id"]) == ("Snow", called["tool_calls"][0]["id"])


def test_editing_and_asking_again_keep_what_was_there(visit, scripted):
    page = visit(scripted)
    for text in ("One", "Two"):
        ask(page, text)

    def edit(which, text):
        page.get_by_role("button", name="Edit").nth(which).click()
        page.get_by_label("Edited message").fill(text)
        with page.expect_request("**/completions") as sent:
            page.keyboard.press("Enter")
        finish(page)
        return contents(sent.value.post_data_json)

    assert edit(1, "Deux") == ["One", "ok", "Deux"]
    click(page, "Ask again")
    finish(page)
    click(page, "Version 3 of 3")
    expect(page.locator(".question")).to_have_text(["One", "Two"])

    assert edit(0, "Un") == ["Un"]
    expect(page.locator("#past button:first-child")).to_have_text(["Un", "One"])
    click(page, "One")
    expect(page.locator(".question")).to_have_text(["One", "Two"])


def test_it_outlives_a_server_that_dies_and_comes_back_with_a_key(visit, tmp_path):
    path = write_gguf(tiny_llama(vocabulary=True, context=65536), tmp_path / "model.gguf")
    model = ["-m", path, "-t", 1, "-l", "97+100"]
    with serving.launch(*model) as server:
        page = visit(server)
        send(page, "First")
        expect(page.locator(".answer")).to_contain_text("aaa")
        box_of(page).fill("Second")
        server.process.kill()
        expect(page.get_by_role("alert")).to_contain_text("lost before the answer ended")
    expect(page.get_by_role("status")).to_have_text("The server cannot be reached. Trying again…")
    expect(box_of(page)).to_have_value("Second")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert").nth(1)).to_have_text("The server cannot be reached.")
    box_of(page).fill("Third")

    with serving.launch(*model, "--port", server.base_url.port, "--api-key", "key", "-n", 2):
        expect(page.get_by_label("API key")).to_be_focused()
        expect(page.locator(".question")).to_have_text(["First", "Second"])
        box_of(page).press("Enter")
        expect(page.get_by_role("alert").nth(2)).to_have_text("The server needs its API key.")
        page.get_by_label("API key").fill("key")
        page.keyboard.press("Enter")
        expect(page.locator(".answer").last).to_have_text("aa")
    expect(page.locator(".question")).to_have_text(["First", "Second", "Third"])


def test_t5_takes_a_task_that_the_text_names_and_no_grammar_of_the_chat(visit, server):
    page = visit(server)
    page.get_by_label("Max tokens").fill("3")
    page.get_by_label("Output").select_option("GBNF grammar")
    click(page, "Settings")
    expect(page.locator("#in-force")).to_contain_text("GBNF grammar")

    choose(page, "t5")
    text = "translate English to French: The house is wonderful."
    body = ask(page, text)
    assert body["prompt"] == text and "grammar" not in body
    expect(page.locator("#in-force")).to_have_text("translate English to German:")

    choose(page, "llama")
    click(page, "GBNF grammar ×")
    assert "grammar" not in ask(page, "Well?")


@pytest.mark.parametrize(
    ("output", "label", "value", "message"),
    [
        ("Free text", "Max tokens", "0", "greater than or equal to 1"),
        ("GBNF grammar", "Schema or grammar", " ", "Write one"),
        ("JSON Schema", "Schema or grammar", "{", "not JSON"),
    ],
)
def test_a_wrong_setting_gets_a_message_at_its_field(
    visit, scripted, output, label, value, message
):
    page = visit(scripted)
    page.get_by_label("Output").select_option(output)
    page.get_by_label(label).fill(value)
    click(page, "Settings")
    box_of(page).fill("Hello")
    click(page, "Send")
    expect(page.get_by_label(label)).to_be_focused()
    expect(page.locator("label", has_text=label).get_by_role("alert")).to_contain_text(message)
    expect(box_of(page)).to_have_value("Hello")


def test_a_chat_past_the_context_loses_its_oldest_turns(visit):
    with (
        serving.scripted_llama(context=400) as model,
        serving.serve({"m": model}, defaults={"script": saying("ok")}) as server,
    ):
        page = visit(server)
        page.get_by_label("Max tokens").fill("1000")
        page.get_by_label("System message").fill("Be brief.")
        bodies = [contents(ask(page, letter * 60)) for letter in "abcdef"]
        assert bodies[2][1] == "a" * 60 and bodies[-1][:2] != bodies[2][:2]
        assert (bodies[-1][0], bodies[-1][-1]) == ("Be brief.", "f" * 60)
        expect(page.locator(".answer")).to_have_text(["ok"] * 6)
        expect(page.locator(".dropped").last).to_contain_text("oldest turns were left out")

        box_of(page).fill("g" * 500)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("the model takes 400")
        assert contents(ask(page, "h"))[-3:] == ["f" * 60, "ok", "h"]


@pytest.mark.parametrize("model", ["bert", "reranker"])
def test_comparing_shows_progress_and_no_stale_scores(visit, server, model):
    page, held = visit(server), []
    choose(page, model)
    page.get_by_label("Texts").fill("\n".join(map(str, range(300))))
    page.route("**/v1/*", lambda route: held.append(route), times=1)
    click(page, "Compare")
    expect(page.locator("#busy")).to_have_text("Working: 0 of 300")
    wait_for(lambda: page.wait_for_timeout(10) or held)  # routes are handled only inside a call
    held[0].continue_()
    expect(page.locator("#ranking li")).to_have_count(300)
    expect(page.locator("#busy")).to_be_hidden()

    page.get_by_label("Query").fill("Another")
    expect(page.locator("#ranking li")).to_have_count(0)
    page.get_by_label("Texts").fill("a\n\n" * 40 + "x" * 300)
    click(page, "Compare")
    too_long = "is too long for this model, which takes 256 tokens."
    expect(page.get_by_role("status")).to_have_text(f"Line 81 {too_long}")
    page.get_by_label("Query").fill("x" * 300)
    click(page, "Compare")
    expect(page.get_by_role("status")).to_have_text(f"The query {too_long}")


def test_a_classifier_labels_each_line(visit):
    with (
        load(tiny_classifier(vocabulary=True), "cpu") as model,
        serving.serve({"m": model}) as server,
    ):
        page = visit(server)
        page.get_by_label("Texts").fill("plum\ntea")
        page.locator("#run").click()
        best = [f"{own[0].label} {own[0].score:.3f}" for own in model.classify(["plum", "tea"])]
        expect(page.locator("#ranking output")).to_contain_text(best)


@pytest.mark.parametrize("panel", ["Settings", "Chats"])
def test_a_phone_keeps_room_for_the_chat_beside_a_panel(visit, server, panel):
    page = visit(server, width=390)
    click(page, panel)
    expect(page.locator("aside:visible")).to_have_count(1)
    assert page.get_by_role("log").bounding_box()["height"] > 280
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.body.scrollWidth") == 390


def test_it_can_be_turned_off(llama):
    with serving.serve({"m": llama}, page=False) as server:
        serving.error_of(server.get("/"), 404)
