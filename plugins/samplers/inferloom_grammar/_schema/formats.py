"""The string formats that are enforced, written from the grammars of their RFCs."""

from typing import NamedTuple


class Format(NamedTuple):
    generated: str
    """A regex whose matches are all valid."""

    necessary: str = ""
    """A regex that is found in every valid string."""


_HEX = "[0-9a-fA-F]"

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURS = "(?:0[48]|[2468][048]|[13579][26])"
_MONTH_AND_DAY = (
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
)
_DATE = f"(?:{_YEAR}-{_MONTH_AND_DAY}|(?:[0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:[Zz]|[+-]{_CLOCK})"

_COUNT = "[0-9]{1,5}"
_CLOCK_SPAN = f"T(?:{_COUNT}H(?:{_COUNT}M(?:{_COUNT}S)?)?|{_COUNT}M(?:{_COUNT}S)?|{_COUNT}S)"
_CALENDAR_SPAN = f"(?:{_COUNT}Y(?:{_COUNT}M(?:{_COUNT}D)?)?|{_COUNT}M(?:{_COUNT}D)?|{_COUNT}D)"
_DURATION = f"P(?:{_CALENDAR_SPAN}(?:{_CLOCK_SPAN})?|{_CLOCK_SPAN}|{_COUNT}W)"

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"


def _ipv6() -> str:
    group = f"{_HEX}{{1,4}}"
    last_two = f"(?:{group}:{group}|{_IPV4})"
    tails = [*(f"(?:{group}:){{{count}}}{last_two}" for count in range(5, -1, -1)), group, ""]
    heads = ["", *(f"(?:(?:{group}:){{0,{count}}}{group})?" for count in range(7))]
    shortened = (f"{head}::{tail}" for head, tail in zip(heads, tails, strict=True))
    return f"(?:(?:{group}:){{6}}{last_two}|{'|'.join(shortened)})"


# Two hyphens in a row are left out, since they may announce Punycode.
_LABEL = "[a-zA-Z0-9]+(?:-[a-zA-Z0-9]+)*"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_HOSTNAME = rf"(?=[a-zA-Z0-9.-]{{1,253}}$)(?=[^.]{{1,63}}(?:\.[^.]{{1,63}})*$){_HOST}"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_ATOM}(?:\.{_ATOM})*@{_LABEL}(?:\.{_LABEL})+"


def _uri_text(also: str) -> str:
    return f"(?:[a-zA-Z0-9._~!$&'()*+,;={also}-]|%{_HEX}{{2}})"


_AUTHORITY = rf"(?:{_uri_text(':')}*@)?(?:\[{_ipv6()}\]|{_uri_text('')}*)(?::[0-9]*)?"
_PATH = f"{_uri_text(':@/')}*"
_ROOTED = f"//{_AUTHORITY}(?:/{_PATH})?|/(?:{_uri_text(':@')}{_PATH})?"
_QUERY_AND_FRAGMENT = rf"(?:\?{_uri_text(':@/?')}*)?(?:#{_uri_text(':@/?')}*)?"
_SCHEME = "[a-zA-Z][a-zA-Z0-9+.-]*:"
_URI = f"{_SCHEME}(?:{_ROOTED}|{_uri_text(':@')}{_PATH})?{_QUERY_AND_FRAGMENT}"
_URI_REFERENCE = f"{_URI}|(?:{_ROOTED}|{_uri_text('@')}+(?:/{_PATH})?)?{_QUERY_AND_FRAGMENT}"

_VARIABLE = r"[a-zA-Z0-9_]+(?:\.[a-zA-Z0-9_]+)*(?::[1-9][0-9]{0,3}|\*)?"
_TEMPLATE = rf"(?:[!#$&(-;=?-\[\]_a-z~]|%{_HEX}{{2}}|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*"
_POINTER = "(?:/(?:[^~]|~[01])*)?"


def _uuid(version: str = _HEX, variant: str = _HEX) -> Format:
    return Format(
        f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}",
        f"{_HEX}{{4}}-{_HEX}{{12}}",
    )


FORMATS = {
    "date": Format(_DATE, r"^\d{4}-\d\d-\d\d$"),
    "time": Format(_TIME, r"^\d\d:\d\d:"),
    "date-time": Format(f"{_DATE}[Tt]{_TIME}", r"^\d{4}-\d\d-\d\d[Tt ]\d\d:"),
    "duration": Format(_DURATION, "^[+-]?P"),
    "ipv4": Format(_IPV4, r"^\d+(\.\d+){3}$"),
    "ipv6": Format(_ipv6(), "^[0-9a-fA-F]*:[0-9a-fA-F]*:"),
    "hostname": Format(_HOSTNAME, "^[^:/@ ]*$"),
    "idn-hostname": Format(_HOSTNAME, "^[^:/@ ]*$"),
    "email": Format(_EMAIL, "@"),
    "idn-email": Format(_EMAIL, "@"),
    "uri": Format(_URI, f"^{_SCHEME}"),
    "iri": Format(_URI, f"^{_SCHEME}"),
    "uri-reference": Format(_URI_REFERENCE),
    "iri-reference": Format(_URI_REFERENCE),
    "uri-template": Format(_TEMPLATE),
    "json-pointer": Format(_POINTER, "^(/|$)"),
    "relative-json-pointer": Format(f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})", r"^\d"),
    "uuid": _uuid(),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},  # Pydantic's
}

NOT_REGULAR = frozenset({"regex"})
"""Standard formats that no regex can describe."""
