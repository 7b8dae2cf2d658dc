"""llama-cpp-python's `Llama` and `LlamaGrammar`, for scripts that change only their import."""

from inferloom_llama_cpp._callbacks import LogitsProcessorList, StoppingCriteriaList
from inferloom_llama_cpp._grammar import LlamaGrammar
from inferloom_llama_cpp._llama import Llama

__all__ = ["Llama", "LlamaGrammar", "LogitsProcessorList", "StoppingCriteriaList"]
