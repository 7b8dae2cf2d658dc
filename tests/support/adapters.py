"""LoRA adapters for tests: random ones as GGUF has them, and those that peft trains."""

import re

import numpy as np

from inferloom import Checkpoint, Tensor

_NOT_ADAPTED = r".*(norm|rel_b|conv|conv1d|rope_\w+|per_layer_token_embd)\.weight"


def random_adapter(base, *, rank=4, alpha=8.0, seed=0, only=r"blk\..*"):
    """An adapter for the matrices whose names match `only`, and the base with it added."""
    rng, factors, changed = np.random.default_rng(seed), {}, {}
    for name, tensor in base.tensors.items():
        is_plain = (
            name.endswith(".weight") and name.replace(".weight", ".scale") not in base.tensors
        )
        if len(tensor.shape) < 2 or not is_plain or re.fullmatch(_NOT_ADAPTED, name):
            continue
        if re.fullmatch(only, name):
            *stack, rows, columns = tensor.shape
            up = rng.normal(0, 0.3 * rank**0.5 / alpha, (*stack, rows, rank))
            down = rng.normal(0, columns**-0.5, (*stack, rank, columns))
            changed[name] = Tensor.from_array(name, tensor.to_numpy() + alpha / rank * up @ down)
            a, b = (up, down.T) if name == "token_embd.weight" else (down, up)
            factors |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
    metadata = {
        "general.type": "adapter",
        "general.architecture": base.architecture,
        "adapter.type": "lora",
        "adapter.lora.alpha": alpha,
    }
    tensors = {name: Tensor.from_array(name, values) for name, values in factors.items()}
    return Checkpoint(source="adapter", metadata=metadata, tensors=tensors), base.with_tensors(
        changed
    )


def trained(model, folder, ids, *, steps=3, rate=3e-3, **settings):
    """Train a language model's adapter on `ids` and save it. Returns the model with it."""
    import peft
    import torch

    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings))
    optimizer = torch.optim.Adam([p for p in adapted.parameters() if p.requires_grad], lr=rate)
    for _ in range(steps):
        optimizer.zero_grad()
        adapted(input_ids=torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
        optimizer.step()
    adapted.save_pretrained(folder)
    return adapted.eval()
