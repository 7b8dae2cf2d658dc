"""The official client against the real program, holding three real models."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest

from support import assets, serving

pytestmark = pytest.mark.reference

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
DOOR = "translate English to French: The door is open."


@pytest.fixture(scope="module")
def real_server():
    names = {"smol": assets.SMOLLM2, "t5": assets.T5_SMALL, "minilm": assets.MINILM}
    flags = [part for name in names for part in ("-m", assets.hub_folder(names[name]), "-a", name)]
    with serving.launch(*flags, "-t", 1, "--temp", 0, "--api-key", "key") as server:
        yield server


@pytest.fixture(scope="module")
def official(real_server):
    with real_server.openai(api_key="key") as client:
        yield client


def test_chat_translation_and_embeddings(official):
    chat = official.chat.completions.create(model="smol", messages=FRANCE, max_tokens=8)
    translation = official.completions.create(model="t5", prompt=DOOR)
    texts = ["A cat sleeps.", "A kitten is napping.", "Shares fell."]
    vectors = [
        each.embedding for each in official.embeddings.create(model="minilm", input=texts).data
    ]

    assert [model.id for model in official.models.list()] == ["smol", "t5", "minilm"]
    assert "Paris" in chat.choices[0].message.content
    assert translation.choices[0].text == "La porte est ouverte."
    _, near, far = np.dot(vectors, vectors[0])
    assert near > 0.5 > 0.2 > far


def test_the_asynchronous_client(real_server):
    async def translate(client):
        messages = [{"role": "user", "content": DOOR}]
        stream = await client.chat.completions.create(model="t5", messages=messages, stream=True)
        return "".join([event.choices[0].delta.content or "" async for event in stream])

    async def main():
        async with real_server.openai("AsyncOpenAI", api_key="key") as client:
            return await asyncio.gather(
                translate(client),
                client.completions.create(model="smol", prompt="1, 2, 3,", max_tokens=3),
                client.embeddings.create(model="minilm", input="tea"),
            )

    translation, counting, embedding = asyncio.run(main())
    assert translation == "La porte est ouverte."
    assert counting.choices[0].text == " 4,"
    assert len(embedding.data[0].embedding) == 384


def test_a_parsed_answer_and_a_tool_call(official):
    import pydantic

    class Capital(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=20)

    schema = Capital.model_json_schema()
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    question = [{"role": "user", "content": "What is the weather in Paris?"}]

    parsed = official.chat.completions.parse(model="smol", messages=FRANCE, response_format=Capital)
    called = official.chat.completions.create(
        model="smol",
        messages=question,
        tools=tools,
        tool_choice="required",
        parallel_tool_calls=False,
    )

    assert parsed.choices[0].message.parsed == Capital(city="Paris")
    (call,) = called.choices[0].message.tool_calls
    assert call.function.name == "weather"
    jsonschema.validate(json.loads(call.function.arguments), schema)


def test_errors_are_the_clients_own(official):
    import openai

    with pytest.raises(openai.NotFoundError) as unknown:
        official.completions.create(model="gpt-4o", prompt="x")
    with pytest.raises(openai.BadRequestError) as too_long:
        official.embeddings.create(model="minilm", input="word " * 600)
    with pytest.raises(openai.AuthenticationError) as keyless:
        official.with_options(api_key="wrong").models.list()
    codes = [error.value.code for error in (unknown, too_long, keyless)]
    assert codes == ["model_not_found", "context_length_exceeded", "invalid_api_key"]


def test_eight_users_at_once_get_the_answers_they_get_alone(official):
    def answer(user):
        prompt = f"Story {user}." + " Once upon a time" * (user % 3)
        options = {"seed": user, "temperature": 1, "max_tokens": 6, "logprobs": 0}
        events = official.completions.create(model="smol", prompt=prompt, stream=True, **options)
        return [(each.choices[0].text, each.choices[0].logprobs.token_logprobs) for each in events]

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(answer, range(8)))

    assert together == list(map(answer, range(8)))
    assert len(set(map(str, together))) == 8
