"""What every job needs to know of a model, and the checks of input that they share."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, cast

import attrs
import numpy as np

from inferloom._engine.task import Work
from inferloom._graph.architecture import Classifier, PairPrompt, Pooling, SentenceSettings
from inferloom._options.makers import DecoderRules
from inferloom._options.option import Option
from inferloom.chat import CHATML, ChatTemplate
from inferloom.chat._prompter import Prompter
from inferloom.errors import ContextOverflow, InvalidInput, PluginError, UnsupportedJob, suggest
from inferloom.replies import ReplyFormat
from inferloom.results import ModelInfo
from inferloom.sampling import SamplerKind
from inferloom.tokenizer import Tokenizer, refuse_far_too_long

Prompt: TypeAlias = str | Iterable[int]

_SPELLED_CONTROL_TOKEN = (
    "A prompt spells a control token, which stays plain text. With parse_special=True it becomes "
    "that token, and parse_special=False says that text is meant."
)

_LACKS = {
    "embed": "gives no token states",
    "rerank": "has no relevance head",
    "classify": "has no head that labels a text",
    "tag": "has no head that labels tokens",
}

_log = logging.getLogger("inferloom.chat")


class _NoTokenizer:
    """Lets a model without a vocabulary work on ids, and explains any other use."""

    end_tokens: frozenset[int] = frozenset()
    adds_leading_space = False

    def __len__(self) -> int:
        return 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnsupportedJob("This model came without a tokenizer, so it takes only token ids.")


@attrs.frozen(kw_only=True)
class Adapter:
    """What a job needs of a loaded adapter. With the defaults, the base model."""

    number: int = 0
    rank: int = 0
    digest: bytes = b""

    prompt: str | None = None
    """What it expects before a text that is embedded."""

    def on(self, work: Work) -> Work:
        if not self.number:
            return work
        return attrs.evolve(work, adapter=self.number, adapter_rank=self.rank, salt=self.digest)


@attrs.frozen(kw_only=True, slots=False)
class Setup:
    info: ModelInfo
    routines: frozenset[str]
    token_limit: int
    decoder_start_token: int | None
    pooling: Pooling
    normalize: bool
    options: Mapping[str, Option]
    defaults: Mapping[str, Any]
    samplers: Mapping[str, SamplerKind]
    has_top_k: bool
    """Whether the backend can read out just the best logits."""

    found_tokenizer: Tokenizer | None
    template_source: str | None

    sentences: SentenceSettings = attrs.field(factory=SentenceSettings)
    classifier: Classifier | None = None
    pair_prompt: PairPrompt | None = None
    encodes_chats: bool = False
    decoder_rules: DecoderRules = attrs.field(factory=DecoderRules)
    adapters: Mapping[str, Adapter] = attrs.field(factory=dict)

    reply_formats: Sequence[Sequence[ReplyFormat]] = ()
    """In tiers, those of the highest precedence first."""

    _prompters: dict[str, Prompter] = attrs.field(factory=dict, init=False)
    _notices: dict[str, object] = attrs.field(factory=dict, init=False)

    @property
    def tokenizer(self) -> Tokenizer:
        found = self.found_tokenizer
        return cast(Tokenizer, _NoTokenizer()) if found is None else found

    @property
    def takes_templates(self) -> bool:
        """Most encoder-decoders take the last user message as it is, unless given a template."""
        if not self.info.is_encoder_decoder or self.template_source is not None:
            return True
        return self.encodes_chats and bool(self.found_tokenizer and self.tokenizer.chat_template)

    def own_template(self, *, has_tools: bool = False) -> str | None:
        if self.template_source or not self.takes_templates:
            return self.template_source
        for_tools = has_tools and self.tokenizer.chat_template_for_tools
        return for_tools or self.tokenizer.chat_template

    def prompter(self, *, has_tools: bool = False) -> Prompter:
        if not (source := self.own_template(has_tools=has_tools)):
            source = CHATML
            self.notice(
                f"{self.info.source} has no chat template, so chats are laid out as ChatML, which "
                "it may not know. Another can be given with chat_template=."
            )
        if not isinstance(source, str) or source not in self._prompters:
            template = ChatTemplate(source, self.tokenizer)
            self._prompters[source] = Prompter(
                template, self.tokenizer, self.reply_formats, self.notice
            )
        return self._prompters[source]

    def notice(self, message: str) -> None:
        """Warn once for each model."""
        if self._notices.setdefault(message, mark := object()) is mark:
            _log.warning("%s", message)

    def notice_spelled_control_token(self, prompt: str) -> None:
        if _SPELLED_CONTROL_TOKEN not in self._notices:
            parts = self.tokenizer.markers.cut(prompt, lambda start, end: True)
            if not self.tokenizer.control_tokens.isdisjoint(parts):
                self.notice(_SPELLED_CONTROL_TOKEN)

    @property
    def start_token(self) -> int:
        if self.decoder_start_token is None:
            raise PluginError(f"{self.info.architecture} gives no decoder_start_token.")
        return self.ids([self.decoder_start_token])[0]

    def require(self, job: str) -> None:
        if job not in self.info.jobs:
            *others, last = self.info.jobs
            jobs = f"{', '.join(others)} and {last}" if others else last
            raise UnsupportedJob(
                f"{self.info.source} ({self.info.architecture}) cannot {job}: it "
                f"{_LACKS.get(job, 'has no decoder')}. It can {jobs}."
            )

    def adapter(self, name: object) -> Adapter:
        if name is None:
            return Adapter()
        if not isinstance(name, str) or name not in self.adapters:
            loaded = ", ".join(self.adapters) or "none; load() takes them as adapters="
            raise InvalidInput(
                f"No adapter is named {name!r:.80}.{suggest(str(name)[:80], self.adapters)} "
                f"Loaded: {loaded}."
            )
        return self.adapters[name]

    def room_after(self, prompt_length: int) -> int:
        """The longest answer that fits after the decoder's prompt."""
        if self.info.decoder_context is None:
            return self.info.context - prompt_length
        return self.info.decoder_context - (prompt_length - 1)  # the last token is never run

    def tokens(
        self, prompt: Prompt, *, parse_special: bool = False, must_fit: bool = True
    ) -> list[int]:
        """Encode a text, or take ids as they are. `must_fit` refuses a hopeless text early."""
        if isinstance(prompt, str):
            if must_fit:
                self.refuse_far_too_long(prompt, parse_special=parse_special)
            prompt = self.tokenizer.encode(prompt, parse_special=parse_special)
        return self.ids(prompt)

    def prompt_tokens(
        self, prompt: Prompt, *, parse_special: bool = False, must_fit: bool = True
    ) -> list[int]:
        tokens = self.tokens(prompt, parse_special=parse_special, must_fit=must_fit)
        if not tokens or (isinstance(prompt, str) and not prompt):
            raise InvalidInput("The prompt is empty. Give some text, or at least one token id.")
        return tokens

    def ids(self, given: Any) -> list[int]:
        if isinstance(given, np.ndarray):
            given = given.tolist()
        if isinstance(given, bytes | bytearray | Mapping | set) or not isinstance(given, Iterable):
            hint = " Messages go to chat, as a list." if isinstance(given, Mapping) else ""
            raise InvalidInput(f"An input is text or a list of token ids, not {given!r:.80}.{hint}")
        ids = list(given)
        if not set(map(type, ids)) <= {int}:
            ids = [_token_id(item) for item in ids]
        if ids and not (min(ids) >= 0 and max(ids) < self.token_limit):
            index = next(i for i, token in enumerate(ids) if not 0 <= token < self.token_limit)
            raise InvalidInput(
                f"Token id {ids[index]} at position {index} is out of range: "
                f"this model's ids run from 0 to {self.token_limit - 1}."
            )
        return ids

    def refuse_far_too_long(self, text: str, *, parse_special: bool = False) -> None:
        refuse_far_too_long(self.tokenizer, text, self.info.context, parse_special=parse_special)

    def check_fits(self, count: int, advice: str = "Shorten it.") -> None:
        _check_fits(count, self.info.context, advice)

    def check_decoder_fits(self, count: int, advice: str = "Shorten it.") -> None:
        _check_fits(count, self.info.decoder_context or self.info.context, advice)


def _check_fits(count: int, context: int, advice: str) -> None:
    if count > context:
        raise ContextOverflow(f"{count} tokens exceed the context of {context}. {advice}")


def is_one_input(given: object) -> bool:
    """Tell a text or a list of ids from a list of those."""
    if isinstance(given, str | bytes):
        return True
    if isinstance(given, np.ndarray):
        return given.ndim == 0 or (given.ndim == 1 and given.dtype.kind not in "OUT")
    if isinstance(given, list | tuple | range):
        return len(given) > 0 and not isinstance(given[0], Iterable)
    return isinstance(given, Mapping) or not isinstance(given, Iterable)


def _token_id(item: object) -> int:
    if isinstance(item, bool) or not isinstance(item, int | np.integer):
        raise InvalidInput(f"Token ids are whole numbers, but the input holds {item!r:.80}.")
    return int(item)
