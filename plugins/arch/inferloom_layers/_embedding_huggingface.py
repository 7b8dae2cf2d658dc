"""The files that sentence-transformers adds to a folder, as GGUF's keys and tensors."""

from pathlib import Path
from typing import Any, NamedTuple

from inferloom import Checkpoint, Config, Tensor
from inferloom.errors import ModelFileError, UnsupportedModel
from inferloom_files import read_json
from inferloom_layers._embedding import POOLING_TYPES, STEPS_KEY, step_name
from inferloom_layers._huggingface import folder_config, read_config

MODEL_SETTINGS = "config_sentence_transformers.json"

# Each mode's flag in older folders, and our name. Their vectors are joined in this order.
_MODES = {
    "cls": ("cls_token", "cls"),
    "max": ("max_tokens", "max"),
    "mean": ("mean_tokens", "mean"),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", "mean_sqrt_len"),
    "weightedmean": ("weightedmean_tokens", "weighted_mean"),
    "lasttoken": ("lasttoken", "last"),
}
_ACTIVATIONS = {
    "torch.nn.modules.linear.Identity": "identity",
    **{
        f"torch.nn.modules.activation.{name}": name.lower()
        for name in ("Tanh", "ReLU", "Sigmoid", "SiLU", "GELU")
    },
}
_MODULE_TENSORS = {"linear": "", "norm": "", "residual": ".residual"}
_AFTER_POOLING = ("Dense", "LayerNorm", "Normalize")
_VECTOR = "sentence_embedding"


class Module(NamedTuple):
    kind: str
    """A class from outside the library keeps its path."""

    path: str


def read_modules(checkpoint: Checkpoint) -> list[Module]:
    """Empty for a folder that sentence-transformers did not save. Dropout is left out."""
    if checkpoint.folder is None or not (path := checkpoint.folder / "modules.json").exists():
        return []
    listed = read_json(path, ModelFileError)
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        raise ModelFileError(f"{path} must hold a list of objects.")
    modules = []
    for entry in (Config(source=str(path), values=entry) for entry in listed):
        kind = entry.text("type")
        if kind.startswith("sentence_transformers."):
            kind = kind.rpartition(".")[2]
        if kind != "Dropout":
            modules.append(Module(kind, entry.text("path", "")))
    return modules


def translate_embedding_settings(
    checkpoint: Checkpoint, *, own_modules: tuple[str, ...] = ()
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The settings and tensors from which `with_embedding_settings` makes the folder's pipeline.

    `own_modules` are classes that the family implements itself.
    """
    modules = read_modules(checkpoint)
    if not modules or checkpoint.folder is None:
        return {}, {}
    kinds = [module.kind for module in modules]
    later = [module for module in modules[1:] if module.kind not in own_modules]
    expected = [("Pooling",), *[_AFTER_POOLING] * len(later)]
    if kinds[0] not in ("Transformer", *own_modules) or any(
        module.kind not in allowed for module, allowed in zip(later, expected, strict=False)
    ):
        raise UnsupportedModel(
            f"{checkpoint.folder / 'modules.json'} lists the modules {', '.join(kinds)}, but only "
            f"Transformer, Pooling and then {', '.join(_AFTER_POOLING)} can be applied. Without "
            "that file, the folder loads as a bare transformer, whose vectors are not the model's."
        )
    settings = {"inferloom.max_length": _max_length(checkpoint), **_model_settings(checkpoint)}
    if not later:
        return settings, {}
    pooling, *steps = later
    settings |= _pooling(read_config(checkpoint.folder / pooling.path / "config.json"))
    settings["inferloom.normalize"] = normalizes = later[-1].kind == "Normalize"
    if normalizes:  # the setting stands for that last step, whose own settings are only checked
        _step(checkpoint.folder, steps.pop())
    described = [_step(checkpoint.folder, module) for module in steps]
    settings[STEPS_KEY] = [kind for kind, _ in described] or None
    settings["inferloom.pooled_scores"] = any(is_score for _, is_score in described[-1:]) or None
    tensors: dict[str, Tensor] = {}
    for index, module in enumerate(steps):
        tensors |= _step_tensors(checkpoint, module, step_name(index))
        if module.kind == "Dense" and (matrix := tensors.get(f"{step_name(index)}.weight")):
            sizes = {"in": matrix.columns, "out": matrix.row_count}  # which llama.cpp needs
            settings |= {f"{step_name(index)}_feat_{side}": n for side, n in sizes.items()}
    return settings, tensors


def _model_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    transformer = folder_config(checkpoint, "sentence_bert_config.json")
    for key in ("processing_kwargs", "query_length", "document_length", "query_expansion"):
        if transformer.get(key):
            raise transformer.unsupported(key, "every text is tokenized in the same way")
    c = folder_config(checkpoint, MODEL_SETTINGS)
    own = c.section("prompts")
    prompts = {name: own.text(name, "") for name in c.get("prompts", {})}
    default = c.choice("default_prompt_name", {None: "", "query": "", "document": "", **prompts})
    return {
        "inferloom.prompt_names": list(prompts) or None,
        "inferloom.prompts": list(prompts.values()) or None,
        "inferloom.default_prompt": default or None,
        "inferloom.dimensions": c.integer("truncate_dim") if "truncate_dim" in c else None,
    }


def _pooling(c: Config) -> dict[str, Any]:
    flagged = [mode for mode, (flag, _) in _MODES.items() if c.flag(f"pooling_mode_{flag}", False)]
    modes = c.get("pooling_mode") or flagged or "mean"
    modes = modes if isinstance(modes, list) else [modes]
    if not all(isinstance(mode, str) and mode in _MODES for mode in modes):
        raise c.unsupported("pooling_mode", f"the modes are {', '.join(_MODES)}")
    first, *more = (_MODES[mode][1] for mode in modes)
    types: dict[str, int] = {name: number for number, name in POOLING_TYPES.items()}
    return {
        "pooling_type": types.get(first),
        "inferloom.pooling": None if first in types else first,
        "inferloom.more_pooling": more or None,
        "inferloom.pools_prompt": None if c.flag("include_prompt", True) else False,
    }


def _step(folder: Path, module: Module) -> tuple[str, bool]:
    """Its name among the steps, and whether it gives a cross-encoder's scores."""
    path = folder / module.path / "config.json"
    has_settings = module.kind == "Dense" or (module.path and path.exists())
    c = read_config(path) if has_settings else Config(source=str(path), values={})
    c.choice("module_input_name", [_VECTOR], _VECTOR)
    is_score = c.choice("module_output_name", {_VECTOR: False, "scores": True}, _VECTOR)
    if module.kind != "Dense":
        return "norm" if module.kind == "LayerNorm" else "normalize", is_score
    activation = c.choice("activation_function", _ACTIVATIONS, "torch.nn.modules.activation.Tanh")
    return f"dense {activation}" + " residual" * c.flag("use_residual", False), is_score


def _step_tensors(checkpoint: Checkpoint, module: Module, name: str) -> dict[str, Tensor]:
    tensors = {
        f"{name}{place}.{suffix}": tensor
        for own, place in _MODULE_TENSORS.items()
        for suffix in ("weight", "bias")
        if (tensor := checkpoint.module_tensors.get(f"{module.path}/{own}.{suffix}"))
    }
    if module.kind != "Normalize" and not tensors:
        raise ModelFileError(
            f"{checkpoint.source} lacks {module.path}/model.safetensors, the weights of a "
            f"{module.kind} module. A pytorch_model.bin is not read; saving the model again with "
            "sentence-transformers replaces it."
        )
    return tensors


def _max_length(checkpoint: Checkpoint) -> int | None:
    transformer = folder_config(checkpoint, "sentence_bert_config.json")
    if "max_seq_length" in transformer:
        return transformer.integer("max_seq_length")
    # Newer folders keep it with the tokenizer, where a huge number stands for no limit.
    tokenizer = folder_config(checkpoint, "tokenizer_config.json")
    if tokenizer.number("model_max_length", 2**31) < 2**31:
        return tokenizer.integer("model_max_length")
    return None
