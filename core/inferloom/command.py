"""What a command plugin registers."""

from inferloom._plugins.registry import Command

__all__ = ["Command"]
