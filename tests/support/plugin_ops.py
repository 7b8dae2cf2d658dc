"""A model that is little more than one plugin's op."""

from types import SimpleNamespace

import numpy as np

import inferloom
from support.assets import ROOT

SNAKE = ROOT / "examples" / "snake" / "my_snake.py"
TABLE = np.linspace(-3, 3, 9 * 13, dtype=np.float32).reshape(9, 13)


def plugin(hook, *records):
    return SimpleNamespace(**{hook: inferloom.hookimpl(lambda: records)})


def logits_through(op, backend, plugins, **settings):
    """The op's result for `TABLE[:, 4:]`, a view that it must take as it comes."""

    def build(g, w, c):
        x = g.split(g.lookup(g.tokens, w["table"]), [4, 9])[1]
        return inferloom.Outputs(context_length=16, logits=g.apply(op, x, **settings))

    architecture = plugin("inferloom_architectures", inferloom.Architecture(name="op", build=build))
    checkpoint = inferloom.Checkpoint(
        source="one op",
        metadata={"general.architecture": "op"},
        tensors={"table.weight": inferloom.Tensor.from_array("table.weight", TABLE)},
    )
    options = {"backend": backend, "threads": 1, "plugins": [architecture, *plugins]}
    with inferloom.load(checkpoint, **options) as model:
        return model.logits(range(len(TABLE)))
