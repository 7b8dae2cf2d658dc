"""Conversations: their messages, and the template that lays them out as a prompt."""

from inferloom.chat._messages import Conversation
from inferloom.chat._template import CHATML, ChatTemplate

__all__ = ["CHATML", "ChatTemplate", "Conversation"]
