"""Settings that several architectures read alike. This is a library, not a plugin.

A setting that GGUF has no key for goes under `<architecture>.inferloom.`, so that a converted
file gives the same answers as its folder.
"""

from inferloom_settings._checks import numbers, positive, unsupported
from inferloom_settings._embedding import embedding_settings, folder_config, with_embedding_settings
from inferloom_settings._layers import (
    ACTIVATION_KEY,
    activation,
    activation_name,
    geometry,
    project_qkv,
)

__all__ = [
    "ACTIVATION_KEY",
    "activation",
    "activation_name",
    "embedding_settings",
    "folder_config",
    "geometry",
    "numbers",
    "positive",
    "project_qkv",
    "unsupported",
    "with_embedding_settings",
]
