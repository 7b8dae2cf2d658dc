"""The codebooks of GGUF's IQ1, IQ2 and IQ3 types, which the `gguf` package carries."""

import numpy as np
from numpy.typing import NDArray


def codebook(type_name: str) -> NDArray[np.int8] | None:
    """The runs of weights that a type's indices stand for, `[entries, 4 or 8]`, if it has any."""
    if not type_name.startswith(("IQ1_", "IQ2_", "IQ3_")):
        return None
    import gguf  # which takes too long for the types that need none

    reader = getattr(gguf.quants, type_name)
    reader.init_grid()
    return np.array(reader.grid, np.int8).reshape(reader.grid_shape)
