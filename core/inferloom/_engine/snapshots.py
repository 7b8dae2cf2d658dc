"""Chooses where in a prompt to save what cannot be rewound: recurrent state, and windows.

A later prompt resumes from the last snapshot before it diverges from this one. Each snapshot takes
memory, and a step has to end there for a state to be saved, so they are few.
"""

import attrs

from inferloom._engine.task import Work


@attrs.frozen(kw_only=True)
class Spacing:
    page_size: int

    least: int
    """The fewest tokens between snapshots at the ends of earlier messages."""

    most: int
    """The most between any two: a multiple of the step, so that these cost no extra step."""

    def plan(self, work: Work, start: int, shared: int) -> list[int]:
        """Positions after `start`, at page boundaries and ascending.

        The first `shared` tokens are those of an earlier prompt, so later ones may share them too.
        """
        if not work.reuse_prefix:
            return []
        points = work.divergence_points or [work.wanted_from]
        *earlier, last = (at - at % self.page_size for at in points)
        certain = {last, shared} if shared - start > self.page_size else {last}
        positions = [start - start % self.page_size]  # a fork may start inside a page
        for position in sorted({*earlier, *certain}):
            positions += range(positions[-1] + self.most, position - self.least + 1, self.most)
            if position - positions[-1] >= (1 if position in certain else self.least):
                positions.append(position)
        return positions[1:]
