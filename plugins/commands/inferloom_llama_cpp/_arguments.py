"""From llama-cpp-python's keywords to inferloom's. One that cannot be honoured is an error."""

from collections.abc import Mapping
from typing import Any

from inferloom.chat import CHATML
from inferloom.errors import InvalidInput
from inferloom_llama_cpp import _callbacks
from inferloom_llama_cpp._callbacks import LogitsProcessorList, StoppingCriteriaList
from inferloom_llama_cpp._grammar import LlamaGrammar

ADAPTER = "lora_path"
"""The name under which that argument's adapter is loaded."""

# In llama-cpp-python these change only speed, memory or logs, so they can be ignored.
_HARMLESS = frozenset(
    {
        *("n_gpu_layers", "split_mode", "main_gpu", "tensor_split", "use_mmap", "use_mlock"),
        *("n_batch", "n_ubatch", "n_threads_batch", "logits_all", "offload_kqv", "flash_attn"),
        *("op_offload", "swa_full", "no_perf", "numa", "draft_model", "verbose", "f16_kv"),
    }
)
_ONLY_DEFAULTS = {
    **dict.fromkeys(("lora_base", "chat_handler", "tokenizer")),
    **dict.fromkeys(("vocab_only", "spm_infill"), False),
    **dict.fromkeys(("rope_scaling_type", "attention_type", "yarn_ext_factor"), -1),
    **dict.fromkeys(("rope_freq_base", "rope_freq_scale", "yarn_orig_ctx"), 0),
    **dict.fromkeys(("yarn_attn_factor", "yarn_beta_slow", "lora_scale"), 1),
    "yarn_beta_fast": 32,
}
_CACHE_TYPES = {None: "f16", 0: "f32", 1: "f16", 2: "q4_0", 8: "q8_0"}
_CHAT_FORMATS = {None: None, "chatml": CHATML}

_SAMPLING = {
    "top_p": 0.95,
    "top_k": 40,
    "min_p": 0.05,
    "typical_p": 1.0,
    "tfs_z": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repeat_penalty": 1.0,
    "mirostat_mode": 0,
    "mirostat_tau": 5.0,
    "mirostat_eta": 0.1,
    "logit_bias": None,
}


def lacking(what: str) -> str:
    return f"inferloom_llama_cpp does not support llama-cpp-python's {what}."


def chosen(name: str, value: Any, meanings: Mapping[Any, Any]) -> Any:
    if value not in meanings:
        raise InvalidInput(f"{lacking(f'{name}={value!r:.40}')} It takes {list(meanings)}.")
    return meanings[value]


def load_keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    rest = dict(given)
    keywords = {
        "cache_type_k": chosen("type_k", rest.pop("type_k", None), _CACHE_TYPES),
        "cache_type_v": chosen("type_v", rest.pop("type_v", None), _CACHE_TYPES),
        "chat_template": chosen("chat_format", rest.pop("chat_format", None), _CHAT_FORMATS),
        "adapters": {ADAPTER: path} if (path := rest.pop("lora_path", None)) else {},
        "overrides": rest.pop("kv_overrides", None),
    }
    threads = rest.pop("n_threads", None)
    for name, value in rest.items():
        is_default = name in _ONLY_DEFAULTS and value in (None, _ONLY_DEFAULTS[name])
        if not (name in _HARMLESS or is_default):
            raise InvalidInput(lacking(f"{name}={value!r:.40}"))
    return keywords | {"threads": threads if threads and threads > 0 else None}


def generation_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults are llama-cpp-python's, which ignores those of a model's maker."""
    rest = dict(given)
    options: dict[str, Any] = {name: rest.pop(name, usual) for name, usual in _SAMPLING.items()}
    options["mirostat"] = options.pop("mirostat_mode")
    options["top_k"] = max(options["top_k"], 0)
    stop = rest.pop("stop", None) or ()
    options["stop"] = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
    if (grammar := rest.pop("grammar", None)) is not None:
        if not isinstance(grammar, LlamaGrammar):
            raise InvalidInput(f"grammar= takes a LlamaGrammar, not {grammar!r:.40}.")
        options[grammar._option] = grammar._source
    processors, criteria = rest.pop("logits_processor", None), rest.pop("stopping_criteria", None)
    if processors or criteria:
        callbacks = (
            LogitsProcessorList(_listed(processors)),
            StoppingCriteriaList(_listed(criteria)),
        )
        options[_callbacks.OPTION] = callbacks
    if unknown := [name for name, value in rest.items() if value is not None]:
        raise InvalidInput(lacking(f"{unknown[0]}="))
    return options


def _listed(given: Any) -> list[Any]:
    return [] if not given else list(given) if isinstance(given, list | tuple) else [given]
