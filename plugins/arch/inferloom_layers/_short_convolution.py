"""The gated short convolution of the "LFM2 Technical Report" (2025)."""

from inferloom import Checkpoint, Graph, Value
from inferloom_layers._hybrid import translate_taps
from inferloom_layers._layer import Layer
from inferloom_layers._projection import Projection


def short_convolution(g: Graph, x: Value, layer: Layer) -> Value:
    """A convolution with a gate on each side of it, and no activation."""
    w = layer.weights["shortconv"]
    projections = Projection.read(w["in_proj"], 3 * x.width).split([x.width] * 3)
    before, after, inputs = (project(g, x) for project in projections)
    return g.linear(after * g.convolve(before * inputs, w["conv"]), w["out_proj"])


def translate_short_convolution(view: Checkpoint) -> Checkpoint:
    """Finish a view that has GGUF's keys and names already, but transformers' shapes."""
    width, taps = (view.config.integer(key) for key in ("embedding_length", "shortconv.l_cache"))
    return view.with_tensors(
        {
            name: translate_taps(tensor, width, taps)
            for name, tensor in view.tensors.items()
            if name.endswith(".shortconv.conv.weight")
        }
    )
