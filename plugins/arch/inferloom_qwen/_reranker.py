"""Qwen3-Reranker: an ordinary Qwen3 that was trained to answer one prompt with yes or no.

No setting says so. As in llama.cpp's converter, a model is known by its name or its README.
"""

import contextlib
import re
from pathlib import Path

import attrs

from inferloom import Checkpoint, Config, Outputs, PairPrompt
from inferloom.errors import ModelFileError
from inferloom_files import open_text

_ANSWERS_KEY = "inferloom.rerank_answers"
_TEMPLATE_KEY = "tokenizer.chat_template.rerank"
_NAME = r"qwen3[-_ ](?:vl[-_ ])?reranker"
_ANSWERS = ["yes", "no"]
# The model needs this very wording.
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def reranker_settings(checkpoint: Checkpoint) -> dict[str, object]:
    """Empty for any other folder."""
    folder, c = checkpoint.folder, checkpoint.config
    is_named = re.search(_NAME, f"{checkpoint.source} {c.get('_name_or_path')}", re.IGNORECASE)
    if not (is_named or (folder and _has_reranker_heading(folder / "README.md"))):
        return {}
    classes = str(c.get("architectures"))
    return {
        _ANSWERS_KEY: _ANSWERS,
        "inferloom.score_activation": "sigmoid" if "Classification" in classes else None,
        "inferloom.default_prompt": None,  # it is the instruction, which has a slot of its own
    }


def _has_reranker_heading(readme: Path) -> bool:
    """The model runs without its README, so that is read only as far as it can be decoded."""
    if readme.is_file():
        with contextlib.suppress(ModelFileError), open_text(readme, ModelFileError) as reader:
            return any(re.match(f"# {_NAME}", line, re.IGNORECASE) for line in reader.lines())
    return False


def with_pair_prompt(outputs: Outputs, c: Config) -> Outputs:
    whole = attrs.evolve(c, prefix="")
    names = f"{c.source} {whole.get('general.name')} {whole.get('general.basename')}"
    if not (_ANSWERS_KEY in c or _TEMPLATE_KEY in whole or re.search(_NAME, names, re.IGNORECASE)):
        return outputs
    template = whole.text(_TEMPLATE_KEY, _TEMPLATE).replace(_INSTRUCTION, "{instruction}")
    if "{query}" not in template or "{document}" not in template:
        raise whole.wrong(_TEMPLATE_KEY, "a text with {query} and {document}")
    own = c.texts("inferloom.prompts")
    prompt = PairPrompt(template=template, instruction=next(filter(None, own), _INSTRUCTION))
    return attrs.evolve(outputs, pair_prompt=prompt)
