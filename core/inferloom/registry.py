"""The installed plugins and what they provide, for commands and tools."""

from inferloom._plugins.discovery import discover
from inferloom._plugins.registry import Catalog, Plugin, Registry

__all__ = ["Catalog", "Plugin", "Registry", "discover"]
