"""Conversations: their messages, and the template that lays them out as a prompt."""

from inferloom.chat._messages import check_messages as check_messages
from inferloom.chat._template import ChatTemplate

__all__ = ["ChatTemplate"]
