"""Conversations: their messages, and the template that lays them out as a prompt."""

from inferloom.chat._messages import Conversation
from inferloom.chat._template import ChatTemplate

__all__ = ["ChatTemplate", "Conversation"]
