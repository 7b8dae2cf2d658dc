"""Real weights of the T5 family."""

import pytest
from numpy.testing import assert_allclose

from support import assets, cli, llama_cpp, references
from support.references import continuation, cosines, forward, load, on_both_backends

pytestmark = [pytest.mark.reference, on_both_backends]

DOOR = "translate English to French: The door is open."
PROMPTS = [
    "Good morning",
    DOOR,
    "summarize: The council met on Tuesday evening and, after a long debate about the cost, voted "
    "to repair the old stone bridge over the river before the start of next winter.",
]
MAX_TOKENS = 16


@pytest.fixture(scope="module", params=[assets.T5_SMALL, assets.FLAN_T5_SMALL])
def repository(request):
    return request.param


@pytest.fixture(scope="module")
def expected(repository):
    from transformers import AutoTokenizer

    folder = assets.hub_folder(repository)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = references.pretrained("T5ForConditionalGeneration", folder)
    encoder = references.pretrained("T5EncoderModel", folder)
    paragraph = tokenizer.encode(references.wikitext_paragraphs()[1])
    source, target = [*paragraph[:139], 1], [0, *paragraph[:39]]

    def text(prompt, beams):
        ids = tokenizer.encode(prompt)
        tokens = continuation(model, ids, num_beams=beams, max_new_tokens=MAX_TOKENS)
        return tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    return {
        "source": source,
        "target": target,
        "logits": forward(model, source, decoder_input_ids=target),
        "states": forward(encoder, tokenizer.encode(PROMPTS[2])),
        "greedy": [text(prompt, 1) for prompt in PROMPTS],
        "beams": [text(prompt, 4) for prompt in PROMPTS],
    }


@pytest.mark.parametrize("source", [assets.hub_folder, llama_cpp.gguf], ids=["folder", "gguf"])
def test_logits_states_and_text_match_transformers(repository, expected, source, backend):
    with load(source(repository), backend) as model:
        logits = model.logits(expected["target"], source=expected["source"])
        references.assert_same_distributions(expected["logits"], logits)

        states = model.token_states(PROMPTS[2])
        assert cosines(expected["states"], states).min() > 0.9999
        assert_allclose(states, expected["states"], atol=5e-3)

        def texts(prompts, **options):
            return [done.text for done in model.generate(prompts, max_tokens=MAX_TOKENS, **options)]

        assert texts(PROMPTS) == expected["greedy"]
        assert texts(PROMPTS, beams=4) == expected["beams"]
        assert texts([DOOR], beams=1) == expected["greedy"][1:2]
        assert texts([DOOR], beams=4) == expected["beams"][1:2]


def test_quantized_t5_small_translates_through_every_call(backend):
    prompt = "translate English to German: The house is wonderful."
    with load(assets.hub_folder(assets.T5_SMALL), backend, quantize="Q8_0") as model:
        texts = {
            model.generate(prompt).text,
            "".join(chunk.text for chunk in model.stream(prompt)),
            model.chat([{"role": "user", "content": prompt}]).text,
        }
    assert texts == {"Das Haus ist wunderbar."}


def test_command_and_server_give_the_references_translation(repository, expected, backend):
    from support import serving

    path, translation = llama_cpp.gguf(repository), expected["greedy"][1]
    flags = ["--backend", backend, "-t", 1, "-n", MAX_TOKENS, "--json"]
    (record,) = cli.run("generate", "-m", path, "-p", DOOR, *flags).records
    with load(path, backend) as model, serving.serve({"t5": model}) as server:
        answer = server.ok("/v1/completions", prompt=DOOR, max_tokens=MAX_TOKENS)
    assert record["text"] == answer["choices"][0]["text"] == translation
