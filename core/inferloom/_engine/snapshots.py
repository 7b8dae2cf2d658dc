"""Chooses where in a prompt to save what cannot be rewound: recurrent state, and windows.

A later prompt resumes from the last snapshot before it parts from this one. Each snapshot takes
memory, and a step has to end there for a state to be saved, so they are few.
"""

import attrs

from inferloom._engine.task import Work


@attrs.frozen(kw_only=True)
class Spacing:
    page_size: int

    least: int
    """Between the ends of earlier messages."""

    most: int
    """Between any two. A multiple of the step, so that such snapshots cost no step of their own."""

    def plan(self, work: Work, start: int, shared: int) -> list[int]:
        """Positions after `start`, at page boundaries and ascending.

        An earlier prompt has the first `shared` tokens too, so a third one is likely to.
        """
        if not work.reuse_prefix:
            return []
        *earlier, last = (at - at % self.page_size for at in work.partings or [work.wanted_from])
        certain = {last, shared} if shared - start > self.page_size else {last}
        positions = [start]
        for position in sorted({*earlier, *certain}):
            positions += range(positions[-1] + self.most, position - self.least + 1, self.most)
            if position - positions[-1] >= (1 if position in certain else self.least):
                positions.append(position)
        return positions[1:]
