"""What the person who starts a server decides."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import attrs

from inferloom import Pooling

DEFAULT_MAX_REQUESTS = 256
DEFAULT_MAX_BODY_BYTES = 8 << 20
DEFAULT_TIMEOUT = 60
DEFAULT_KEEP_ALIVE = 15
EUCLIDEAN = 2

# Each route has fields of its own for these, and its own way to report them.
ROUTE_OPTIONS = ("logprobs", "prompt_logprobs")

ServedPooling: TypeAlias = Pooling | Literal["none"]


@attrs.frozen(kw_only=True)
class Settings:
    api_keys: tuple[str, ...] = attrs.field(default=(), repr=False)

    origins: tuple[str, ...] = ()
    """Other sites whose pages may call this server; "*" is any."""

    loopback: bool = True
    """Whether only this machine can connect."""

    max_requests: int = DEFAULT_MAX_REQUESTS
    """Running and waiting together."""

    max_body_bytes: int = DEFAULT_MAX_BODY_BYTES

    timeout: float = DEFAULT_TIMEOUT
    """Seconds that a client may take over its headers, its body, or a piece of the answer."""

    keep_alive_seconds: float = DEFAULT_KEEP_ALIVE
    """The longest that a stream stays silent; 0 is without limit."""

    page: bool = True

    prefills: bool = False
    """Whether chat completions continue a last message from the assistant unasked."""

    defaults: Mapping[str, Any] = attrs.field(factory=dict)
    """Generation options for requests that do not give them."""

    truncate: bool = False
    """Whether texts to embed, rerank or classify are cut, unless a request says."""

    pooling: ServedPooling | None = None
    embd_normalize: int = EUCLIDEAN
