"""Editors complete an import to the module that defines a class, so such paths keep working."""

import sys

from inferloom._checkpoint import checkpoint, weights
from inferloom._graph import architecture, builder
from inferloom._options import option

for _name, _module in {
    "architecture": architecture,
    "checkpoint": checkpoint,
    "graph": builder,
    "options": option,
    "weights": weights,
}.items():
    sys.modules[f"inferloom.{_name}"] = _module
    setattr(sys.modules["inferloom"], _name, _module)
