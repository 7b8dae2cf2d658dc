"""Agent libraries finish a tool loop on real weights, streamed and not."""

import asyncio
import functools
import json
import operator

import pytest

import inferloom
from support import assets, serving

pytestmark = pytest.mark.reference

TASKS = {
    assets.GRANITE_DENSE: (
        "First find the city where Ada lives. Then get the weather in that city, and tell me.",
        [("find_city", "Ada"), ("get_weather", "Oslo")],
    ),
    # After one result, this model makes up the rest.
    assets.GRANITE_MOE: ("What is the weather in Oslo?", [("get_weather", "Oslo")]),
}
MODELS = [assets.GRANITE_DENSE, pytest.param(assets.GRANITE_MOE, marks=pytest.mark.slow)]
MAX_TURNS = 5
# Models this small would guess the city in a second call, and not wait for it.
OPTIONS = {"temperature": 0, "max_tokens": 200, "parallel_tool_calls": False}

calls = []


def find_city(person: str) -> str:
    """Find the city where a person lives."""
    calls.append(("find_city", person))
    return "Ada lives in Oslo."


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    calls.append(("get_weather", city))
    return "It is 17 degrees and sunny."


FUNCTIONS = {each.__name__: each for each in (find_city, get_weather)}
SCHEMAS = [
    {
        "name": name,
        "description": FUNCTIONS[name].__doc__,
        "parameters": {
            "type": "object",
            "properties": {key: {"type": "string"}},
            "required": [key],
        },
    }
    for name, key in zip(FUNCTIONS, ("person", "city"), strict=True)
]


@pytest.fixture(scope="module", params=MODELS)
def server(request):
    with (
        inferloom.load(request.param, quantize="q8_0", context=2048) as model,
        serving.serve({"granite": model}, defaults=OPTIONS) as client,
    ):
        client.model = model
        client.task, client.due_calls = TASKS[request.param]
        yield client


def with_the_library(server, streams):
    messages, model = [{"role": "user", "content": server.task}], server.model
    options = {"tools": list(FUNCTIONS.values()), **OPTIONS}
    for _ in range(MAX_TURNS):
        done = (
            [*model.stream(messages, **options)][-1].completion
            if streams
            else model.chat(messages, **options)
        )
        if not done.tool_calls:
            return done.content
        messages.append(done.message)
        for call in done.tool_calls:
            result = FUNCTIONS[call.name](**call.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def with_openai_chat(server, streams):
    messages = [{"role": "user", "content": server.task}]
    request = {
        "model": "granite",
        "tools": [{"type": "function", "function": each} for each in SCHEMAS],
    }
    with server.openai() as client:
        for _ in range(MAX_TURNS):
            if streams:
                with client.chat.completions.stream(messages=messages, **request) as stream:
                    message = stream.get_final_completion().choices[0].message
            else:
                message = (
                    client.chat.completions.create(messages=messages, **request).choices[0].message
                )
            if not message.tool_calls:
                return message.content
            messages.append(message)
            for call in message.tool_calls:
                result = FUNCTIONS[call.function.name](**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def with_openai_responses(server, streams):
    items = [{"role": "user", "content": server.task}]
    request = {"model": "granite", "tools": [{"type": "function"} | each for each in SCHEMAS]}
    with server.openai() as client:
        for _ in range(MAX_TURNS):
            if streams:
                with client.responses.stream(input=items, **request) as stream:
                    response = stream.get_final_response()
            else:
                response = client.responses.create(input=items, **request)
            called = [item for item in response.output if item.type == "function_call"]
            if not called:
                return response.output_text
            items += response.output
            for call in called:
                result = FUNCTIONS[call.name](**json.loads(call.arguments))
                items.append(
                    {"type": "function_call_output", "call_id": call.call_id, "output": result}
                )


def with_anthropic(server, streams):
    messages = [{"role": "user", "content": server.task}]
    tools = [
        {
            "name": each["name"],
            "description": each["description"],
            "input_schema": each["parameters"],
        }
        for each in SCHEMAS
    ]
    request = {"model": "granite", "max_tokens": 200, "tools": tools}
    with server.anthropic() as client:
        for _ in range(MAX_TURNS):
            if streams:
                with client.messages.stream(messages=messages, **request) as stream:
                    message = stream.get_final_message()
            else:
                message = client.messages.create(messages=messages, **request)
            if message.stop_reason != "tool_use":
                return message.content[-1].text
            results = [
                {
                    "type": "tool_result",
                    "tool_use_id": each.id,
                    "content": FUNCTIONS[each.name](**each.input),
                }
                for each in message.content
                if each.type == "tool_use"
            ]
            messages += [
                {"role": "assistant", "content": message.content},
                {"role": "user", "content": results},
            ]


def with_pydantic_ai(server, streams):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def read(context, events):
        async for _ in events:
            pass

    async def run():
        async with server.openai("AsyncOpenAI") as client:
            model = OpenAIChatModel("granite", provider=OpenAIProvider(openai_client=client))
            agent = Agent(model, tools=list(FUNCTIONS.values()))
            return (
                await agent.run(server.task, event_stream_handler=read if streams else None)
            ).output

    return asyncio.run(run())


def with_langchain(server, streams):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    tools = {name: tool(function) for name, function in FUNCTIONS.items()}
    messages = [("user", server.task)]
    with server.openai() as client:
        address = {
            "base_url": str(client.base_url),
            "api_key": "none",
            "http_client": client._client,
        }
        model = ChatOpenAI(model="granite", **address).bind_tools(list(tools.values()))
        for _ in range(MAX_TURNS):
            message = (
                functools.reduce(operator.add, model.stream(messages))
                if streams
                else model.invoke(messages)
            )
            if not message.tool_calls:
                return message.content
            messages += [
                message,
                *(tools[call["name"]].invoke(call) for call in message.tool_calls),
            ]


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    "loop",
    [
        with_the_library,
        with_openai_chat,
        with_openai_responses,
        with_anthropic,
        with_pydantic_ai,
        with_langchain,
    ],
)
def test_a_tool_loop(server, loop, streams):
    calls.clear()
    answer = loop(server, streams)
    assert calls == server.due_calls and "17" in answer
