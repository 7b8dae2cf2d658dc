"""An architecture's view of the tensors, which remembers those that it has used."""

from inferloom._checkpoint.checkpoint import Checkpoint
from inferloom.errors import ModelFileError
from inferloom.tensor import Tensor


class Weights:
    """A place in the tree of tensor names: `w["blk.0"]["attn_q"].weight`.

    A tensor without a suffix, such as GGUF's `blk.0.ssm_a`, is the weight of its own place.
    """

    def __init__(self, checkpoint: Checkpoint, path: str = "", used: set[str] | None = None):
        self._checkpoint = checkpoint
        self._path = path
        self._used = set() if used is None else used

    def __getitem__(self, name: str) -> "Weights":
        return Weights(self._checkpoint, self._below(name), self._used)

    def __contains__(self, name: str) -> bool:
        return self[name]._weight_name() in self._checkpoint.tensors

    @property
    def weight(self) -> Tensor:
        tensor = self._use(self._weight_name())
        if tensor is None:
            raise ModelFileError(
                f"{self._checkpoint.source} lacks the tensor {self._below('weight')!r}."
            )
        return tensor

    @property
    def bias(self) -> Tensor | None:
        return self._use(self._below("bias"))

    @property
    def scale(self) -> Tensor | None:
        """What the matrix's product is multiplied by: one value, or one for each expert."""
        return self._use(self._below("scale"))

    def unused(self) -> list[str]:
        """Name the checkpoint's tensors that nothing has asked for."""
        return [name for name in self._checkpoint.tensors if name not in self._used]

    def _below(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name

    def _weight_name(self) -> str:
        suffixed = self._below("weight")
        return suffixed if suffixed in self._checkpoint.tensors else self._path

    def _use(self, full_name: str) -> Tensor | None:
        self._used.add(full_name)
        return self._checkpoint.tensors.get(full_name)
