"""How each family writes its thoughts and its tool calls."""

import inferloom
from inferloom.replies import ReplyFormat

_NAMED_JSON = '{"name": "$NAME", "arguments": $ARGUMENTS}'
# As Granite 3 and Hermes 2 mostly write it, whatever their templates say.
_SORTED_JSON = '{"arguments": $ARGUMENTS, "name": "$NAME"}'
_MISTRAL_THOUGHT = ("[THINK]", "[/THINK]")
_NEXT_MESSAGE = "<|end|><|start|>assistant"
_CONTENT_TYPES = (" json", " <|constrain|> json", "")

_FORMATS = [
    # Qwen2.5 and 3, Granite 4, and Hermes.
    ReplyFormat(
        name="hermes",
        calls=tuple(f"<tool_call>\n{each}\n</tool_call>" for each in (_NAMED_JSON, _SORTED_JSON)),
    ),
    # Qwen3.5 and Qwen3-Coder.
    ReplyFormat(
        name="qwen-xml",
        calls=("<tool_call>\n<function=$NAME>\n$ARGUMENTS\n</function>\n</tool_call>",),
        argument="<parameter=$KEY>\n$VALUE\n</parameter>",
        argument_separator="\n",
        values="raw",
    ),
    ReplyFormat(
        name="llama3",
        calls=(
            '{"name": "$NAME", "parameters": $ARGUMENTS}',
            '{"type": "function", "name": "$NAME", "parameters": $ARGUMENTS}',
            '<|python_tag|>{"name": "$NAME", "parameters": $ARGUMENTS}',
        ),
        separator=None,
        only_at_start=True,
    ),
    ReplyFormat(
        name="mistral-nemo",
        openings="[TOOL_CALLS] [",
        calls=(_NAMED_JSON, '{"name": "$NAME", "arguments": $ARGUMENTS, "id": "$ID"}'),
        separator=", ",
        closing="]",
        thought=_MISTRAL_THOUGHT,
    ),
    # Mistral Small 3.2, Devstral and Ministral 3.
    ReplyFormat(
        name="mistral",
        calls=(
            "[TOOL_CALLS]$NAME[ARGS]$ARGUMENTS",
            "[TOOL_CALLS]$NAME[CALL_ID]$ID[ARGS]$ARGUMENTS",
        ),
        separator="",
        thought=_MISTRAL_THOUGHT,
    ),
    ReplyFormat(
        name="granite3",
        openings=("<|tool_call|>[", "<tool_call>["),
        calls=(_NAMED_JSON, _SORTED_JSON),
        separator=", ",
        closing="]",
        wrappers=("<response>$TEXT</response>",),
        sign="<|tool_call|> followed by a JSON list",
    ),
    ReplyFormat(
        name="gemma4",
        calls=("<|tool_call>call:$NAME$ARGUMENTS<tool_call|>",),
        separator="",
        values="bare keys",
        quotes=('<|"|>', '<|"|>'),
        thought=("<|channel>thought\n", "<channel|>"),
    ),
    # gpt-oss. Its template names the tool before the channel, and its makers' library after it.
    ReplyFormat(
        name="harmony",
        calls=tuple(
            f"{header}{content_type}<|message|>$ARGUMENTS"
            for header in (
                " to=functions.$NAME<|channel|>commentary",
                "<|channel|>commentary to=functions.$NAME",
                "<|channel|>analysis to=functions.$NAME",
            )
            for content_type in _CONTENT_TYPES
        ),
        separator=None,
        thought=("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
        wrappers=(
            "<|channel|>final<|message|>$TEXT",
            "<|channel|>final <|constrain|> json<|message|>$TEXT",
            f"<|channel|>commentary<|message|>$TEXT{_NEXT_MESSAGE}",
        ),
        always_wrapped=True,
    ),
    ReplyFormat(
        name="glm",
        calls=("<tool_call>$NAME\n$ARGUMENTS\n</tool_call>",),
        argument="<arg_key>$KEY</arg_key>\n<arg_value>$VALUE</arg_value>",
        argument_separator="\n",
        values="raw",
    ),
    ReplyFormat(
        name="lfm2",
        openings="<|tool_call_start|>[",
        calls=("$NAME($ARGUMENTS)",),
        separator=", ",
        closing="]<|tool_call_end|>",
        argument="$KEY=$VALUE",
        argument_separator=", ",
        values="python",
        sign="List of tools: ",
    ),
    ReplyFormat(
        name="minicpm5",
        calls=('<function name="$NAME">\n$ARGUMENTS\n</function>',),
        argument='<param name="$KEY">$VALUE</param>',
        argument_separator="\n",
        values="raw",
        quotes=("<![CDATA[", "]]>"),
    ),
    # DeepSeek V3.1, and then V3, R1 and R1's distilled models.
    ReplyFormat(
        name="deepseek",
        openings="<｜tool▁calls▁begin｜>",
        calls=("<｜tool▁call▁begin｜>$NAME<｜tool▁sep｜>$ARGUMENTS<｜tool▁call▁end｜>",),
        separator="",
        closing="<｜tool▁calls▁end｜>",
    ),
    ReplyFormat(
        name="deepseek-r1",
        openings="<｜tool▁calls▁begin｜>",
        calls=(
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$NAME\n```json\n$ARGUMENTS\n```"
            "<｜tool▁call▁end｜>",
        ),
        closing="<｜tool▁calls▁end｜>",
        sign="<｜tool▁call▁begin｜>' + tool['type']",
    ),
]


@inferloom.hookimpl
def inferloom_reply_formats() -> list[ReplyFormat]:
    return _FORMATS
