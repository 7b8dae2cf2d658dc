import pytest

from support.vocabularies import KEY, from_metadata, published, published_cases


def assert_cases(tokenizer, name):
    cases = published_cases(name)
    assert len(cases) > 40
    for text, expected in cases:
        assert tokenizer.encode(text, add_special=False) == expected, text


@pytest.mark.parametrize("name", ["llama-spm", "gpt-2", "starcoder", "deepseek-coder", "bert-bge"])
def test_gguf_vocabulary_gives_llama_cpps_ids_and_survives_export(name):
    assert_cases(published(name), name)
    assert_cases(from_metadata(published(name).gguf_metadata()), name)


def test_llama3_gives_llama_cpps_ids_from_tiktoken_and_from_derived_merges():
    metadata = published("llama3").gguf_metadata()

    assert len(metadata[KEY + "merges"]) == 280_147  # as in Meta's own GGUF files
    assert_cases(published("llama3"), "llama-bpe")
    assert_cases(from_metadata(metadata), "llama-bpe")


@pytest.mark.parametrize("name", ["llama-spm", "gpt-2", "llama3"])
def test_decoding_gives_the_text_back(name):
    tokenizer = published(name)
    for text, _ in published_cases("gpt-2"):
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    ("name", "size", "markers", "ends"),
    [
        ("llama3", 128_256, {"<|start_header_id|>": 128_006}, {128_001, 128_008, 128_009}),
        (
            "llama4",
            202_048,
            {"<|header_start|>": 200_005, "<|image_start|>": 200_080, "<|patch|>": 200_092},
            {200_001, 200_007, 200_008},
        ),
    ],
)
def test_metas_files_get_their_special_tokens(name, size, markers, ends):
    tokenizer = published(name)

    assert (len(tokenizer), tokenizer.end_tokens) == (size, ends)
    for text, token in markers.items():
        assert tokenizer.encode(text, parse_special=True) == [tokenizer.bos_token, token]
        assert token not in tokenizer.encode(text)
