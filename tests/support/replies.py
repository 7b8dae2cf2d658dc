"""Tiny models with real chat templates, whose vocabularies hold the families' markers."""

import functools

import attrs

import inferloom
from inferloom import Vocabulary
from support import llama_cpp
from support.scripted import ScriptPlugin
from support.tiny_models import BYTE_VOCABULARY_SIZE, EOS, byte_vocabulary, tiny_llama

INFILL_MARKERS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>")
REPOSITORY_MARKERS = ("<|repo_name|>", "<|file_sep|>")
ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|return|>", "<|call|>", "<turn|>"),
    *("<|tool_response>", "<｜end▁of▁sentence｜>", "<end_of_turn>"),
)
MARKERS = (
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[THINK]", "[/THINK]", "[TOOL_CALLS]"),
    *("[ARGS]", "[CALL_ID]", "<|tool_call|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    *("<|channel>", "<channel|>", "<|channel|>", "<|message|>", "<|start|>", "<|end|>"),
    *("<|constrain|>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<function"),
    *("</function>", "<param", "</param>", "<|tool_call_start|>", "<|tool_call_end|>"),
    *("<|python_tag|>", "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>"),
    *("<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"),
)

QWEN3, QWEN35, GPT_OSS = "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "openai-gpt-oss-120b"
LLAMA3, GEMMA2, GEMMA4 = (
    "meta-llama-Llama-3.1-8B-Instruct",
    "google-gemma-2-2b-it",
    "google-gemma-4-31B-it",
)
NEMO, MINISTRAL = "mistralai-Mistral-Nemo-Instruct-2407", "mistralai-Ministral-3-14B-Reasoning-2512"
GRANITE3, LFM2 = "ibm-granite-granite-3.3-2B-Instruct", "LFM2.5-8B-A1B"

ONE_OF_EACH_FORMAT = {
    "hermes": QWEN3,
    "qwen-xml": QWEN35,
    "llama3": LLAMA3,
    "mistral-nemo": NEMO,
    "mistral": MINISTRAL,
    "granite3": GRANITE3,
    "gemma4": GEMMA4,
    "harmony": GPT_OSS,
    "glm": "GLM-4.7-Flash",
    "lfm2": LFM2,
    "minicpm5": "openbmb-MiniCPM5-1B",
    "deepseek": "deepseek-ai-DeepSeek-V3.1",
    "deepseek-r1": "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "taught": GEMMA2,
}

THINKING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% elif opens %}<think>\n{% endif %}"
    "{% endif %}"
)
"""Needs no files. The variable `opens` starts the thought in the prompt."""

QUESTION = [{"role": "user", "content": "Go."}]


@functools.cache
def template_files():
    return {path.stem: path for path in (llama_cpp.source() / "models/templates").glob("*.jinja")}


def template(name):
    return name if "{" in name else template_files()[name].read_text(encoding="utf-8")


def model_with(name, *, control=True, words=(), plugins=(), context=16384):
    """Without `control`, markers are spelled byte by byte. `words` become tokens of their own."""
    keys = byte_vocabulary(chat_template=name and template(name))
    controls = [*ENDS, *(MARKERS if control else ())]
    keys["tokenizer.ggml.tokens"] += [*controls, *words]
    keys["tokenizer.ggml.token_type"] += [3] * len(controls) + [4] * len(words)
    size = BYTE_VOCABULARY_SIZE + len(controls) + len(words)
    checkpoint = tiny_llama(vocabulary_size=size, context=context, layers=1, width=32, heads=2)
    checkpoint = attrs.evolve(checkpoint, vocabulary=Vocabulary(source="tiny", metadata=keys))
    return inferloom.load(checkpoint, threads=1, plugins=[ScriptPlugin(), Leaning(), *plugins])


def script(model, text):
    """The tokens of a reply, up to its first end token."""
    tokens = [*model.tokenizer.encode(text, add_special=False, parse_special=True), EOS]
    return tokens[
        : 1 + next(i for i, each in enumerate(tokens) if each in model.tokenizer.end_tokens)
    ]


def tool(name, required=None, **properties):
    parameters = {
        "type": "object",
        "properties": properties,
        "required": list(properties if required is None else required),
    }
    function = {"name": name, "description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


def parts(done):
    return done.reasoning, done.content, [(call.name, call.arguments) for call in done.tool_calls]


class _Lean(inferloom.Sampler):
    def __init__(self, wishes):
        self.wishes, self.said = wishes, []

    def apply(self, logits):
        """Prefers the token that goes on with the longest part of a wish that it has just said."""
        for wish in self.wishes:
            done = max(n for n in range(len(wish)) if n == 0 or self.said[-n:] == wish[:n])
            indices, _ = logits.locate([wish[done]])
            logits.values[indices] += 100 * (1 + done)

    def accept(self, token):
        self.said.append(token)
        self.wishes = [wish for wish in self.wishes if self.said[-len(wish) :] != wish]


class Leaning:
    """Adds the option `wish`: tokens that the model says wherever it may. It never insists."""

    @inferloom.hookimpl
    def inferloom_samplers(self):
        option = inferloom.Option(name="wish", type=list, help="Tokens to prefer.")

        def create(options, context):
            return _Lean([list(options["wish"])]) if options["wish"] else None

        return [inferloom.SamplerKind(name="wish", order=-2, options=(option,), create=create)]
