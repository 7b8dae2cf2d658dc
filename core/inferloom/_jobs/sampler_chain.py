"""One sequence's samplers in order, and the final choice of a token."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from inferloom._jobs.guarded_sampler import GuardedSampler
from inferloom._jobs.logprobs import broken_logits
from inferloom._plugins.guard import guarded
from inferloom.arrays import Floats
from inferloom.errors import InferloomError, InvalidInput, suggest
from inferloom.sampling import Logits, Sampler, SamplerContext, SamplerKind


@attrs.frozen(kw_only=True)
class SamplerChain:
    samplers: tuple[GuardedSampler, ...]
    greedy: bool
    banned: list[int]
    random: Callable[[], float]

    @property
    def takes_argmax(self) -> bool:
        """Whether the backend can choose the token by itself."""
        return self.greedy and not self.samplers and not self.banned

    @property
    def candidates(self) -> int | None:
        """How many of the best logits settle its choice, or None if it may need them all."""
        lowered = len(self.banned)
        for sampler in self.samplers:
            if sampler.keeps_best is not None:
                return lowered + sampler.keeps_best
            if sampler.lowers_at_most is None:
                return None
            lowered += sampler.lowers_at_most
        return lowered + 1 if self.greedy else None

    def filter(self, row: Floats | Logits) -> Logits:
        """Apply the samplers, which may overwrite `row`."""
        logits = row if isinstance(row, Logits) else Logits(row)
        if self.banned:
            logits.values[logits.locate(self.banned)[0]] = -np.inf
        for sampler in self.samplers:
            if not sampler.apply(logits):
                break
        return logits

    def choose(self, row: Floats | Logits) -> int:
        """`row` is all the logits, or the `candidates` best at least."""
        logits = row if isinstance(row, Logits) else Logits(row)
        place = int(logits.values.argmax())  # or the first NaN
        if not math.isfinite(logits.values[place]):
            raise broken_logits()
        if self.greedy and not self.samplers and logits.token_at(place) not in self.banned:
            return logits.token_at(place)
        self.filter(logits)
        best = int(logits.values.argmax()) if len(logits) else None
        if best is None or not logits.values[best] > -np.inf:
            raise no_token_left()
        if self.greedy or logits.values[best] == np.inf:
            return logits.token_at(best)
        cumulative = np.exp(logits.values - logits.values[best]).cumsum(dtype=np.float64)
        drawn = cumulative.searchsorted(self.random() * cumulative[-1], side="right")
        return logits.token_at(int(drawn) if drawn < len(cumulative) else best)

    def accept(self, token: int) -> None:
        for sampler in self.samplers:
            sampler.accept(token)

    def fork(self) -> "SamplerChain":
        if not self.samplers:
            return self
        return attrs.evolve(self, samplers=tuple(sampler.fork() for sampler in self.samplers))

    def forced_tokens(self) -> Sequence[int]:
        for sampler in self.samplers:
            if tokens := sampler.forced_tokens():
                return tokens
        return ()

    def parser(self) -> Callable[[str], Any] | None:
        return next(filter(None, (sampler.parser() for sampler in self.samplers)), None)


def no_token_left() -> InferloomError:
    return InferloomError(
        "No token is left to choose: the options rule out every one. A finished grammar with "
        "ignore_eos does that, and so does a logit bias against all that a grammar allows."
    )


def make_chain(
    kinds: Mapping[str, SamplerKind],
    options: Mapping[str, Any],
    defaults: Mapping[str, Any],
    context: SamplerContext,
    banned: Sequence[int] = (),
) -> SamplerChain:
    created = {
        kind.name: guarded("sampler", kind.name, kind.create, options, context)
        for kind in kinds.values()
    }
    active = {name: sampler for name, sampler in created.items() if sampler is not None}
    greedy = options["beams"] is not None or any(sampler.greedy for sampler in active.values())
    if greedy:
        active = {name: sampler for name, sampler in active.items() if not kinds[name].shapes_draw}
    replaced = {other for name in active for other in kinds[name].replaces}
    names = [name for name in _order(kinds, options, defaults, active) if name in active]
    names = [name for name in names if name not in replaced]
    ends = sorted(context.tokenizer.end_tokens) if options["ignore_eos"] else []
    return SamplerChain(
        samplers=tuple(GuardedSampler(n, active[n], context.vocabulary_size) for n in names),
        greedy=greedy,
        banned=[token for token in (*banned, *ends) if token < context.vocabulary_size],
        random=context.random,
    )


def _order(
    kinds: Mapping[str, SamplerKind],
    options: Mapping[str, Any],
    defaults: Mapping[str, Any],
    active: Mapping[str, Sampler],
) -> list[str]:
    usual = sorted(kinds, key=lambda name: (kinds[name].order, name))
    chosen = options["samplers"]
    if chosen is None:
        return usual
    movable = [name for name in usual if kinds[name].order >= 0]
    for name in chosen:
        if name not in movable:
            raise InvalidInput(
                f"samplers= names {name!r}.{suggest(name, movable)} It takes: {', '.join(movable)}."
            )
    left_out = [name for name in movable if name in active and name not in chosen]
    # One that replaces others, such as mirostat, is switched on by its options alone.
    last = [name for name in left_out if kinds[name].replaces]
    in_use = {option.name for name in chosen for option in kinds[name].options}
    for name in left_out:
        own = [option for option in kinds[name].options if option.name not in in_use]
        unset = {option.name: (option.default, defaults.get(option.name)) for option in own}
        changed = [each for each, values in unset.items() if options[each] not in values]
        if changed and name not in last:
            raise InvalidInput(f"{changed[0]} is set, but samplers= leaves out {name!r}.")
    return [name for name in usual if name not in movable] + list(chosen) + last
