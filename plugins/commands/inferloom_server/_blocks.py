"""An answer as a series of blocks, which is how the Responses and Messages protocols see it."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import attrs

from inferloom import Chunk


@attrs.define(kw_only=True, eq=False)
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int = 0

    text: str = ""
    """For a call, the JSON of its arguments."""

    name: str = ""
    call_id: str = ""
    is_cut: bool = False


class BlockEvent(NamedTuple):
    action: Literal["open", "add", "close"]
    block: Block
    text: str = ""


class Blocks:
    """Turns one answer's chunks into blocks, of which one at a time is open."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._whole_calls: set[str] = set()

    def take(self, chunk: Chunk) -> list[BlockEvent]:
        return list(self.events(chunk))

    def events(self, chunk: Chunk) -> Iterator[BlockEvent]:
        """A block holds what has been added up to the event that is yielded."""
        self._whole_calls.update(call.id for call in chunk.tool_calls)
        if chunk.reasoning:
            yield from self._add(Block(kind="reasoning"), chunk.reasoning)
        if chunk.content:
            yield from self._add(Block(kind="text"), chunk.content)
        for delta in chunk.call_deltas:
            call = Block(kind="call", name=delta.name, call_id=delta.id)
            yield from self._add(call, delta.arguments)
        if chunk.completion is not None and self.blocks:
            last = self.blocks[-1]
            is_call = last.kind == "call"
            is_at_limit = chunk.finish_reason == "length"
            last.is_cut = last.call_id not in self._whole_calls if is_call else is_at_limit
            yield BlockEvent("close", last)

    def _add(self, new: Block, text: str) -> Iterator[BlockEvent]:
        last = self.blocks[-1] if self.blocks else None
        if last is None or (last.kind, last.call_id) != (new.kind, new.call_id):
            if last is not None:
                yield BlockEvent("close", last)
            new.index = len(self.blocks)
            self.blocks.append(new)
            yield BlockEvent("open", last := new)
        if text:
            last.text += text
            yield BlockEvent("add", last, text)
