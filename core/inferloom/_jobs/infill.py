"""The prompt for filling in the middle of a text, laid out as llama.cpp does."""

from collections.abc import Iterable

from inferloom._jobs.setup import Prompt, Setup
from inferloom.errors import UnsupportedJob

_NEEDED = ("prefix", "suffix", "middle")


def infill_tokens(
    setup: Setup, prefix: Prompt, suffix: str, other_files: Iterable[tuple[str, str]]
) -> list[int]:
    tokenizer = setup.tokenizer
    markers = tokenizer.infill_tokens
    if missing := [role for role in _NEEDED if role not in markers]:
        raise UnsupportedJob(
            f"{setup.info.source} cannot fill in the middle: its vocabulary has no token that "
            f"marks the {missing[0]}. Leave out the suffix, or use a model made for code."
        )
    tokens = list(tokenizer.prefix_tokens)

    def add(role: str | None, text: Prompt) -> None:
        setup.check_fits(len(tokens), "Give less text around the gap, or fewer other files.")
        if isinstance(text, str):
            setup.refuse_far_too_long(text)
            text = tokenizer.encode(text, add_special=False)
        tokens.extend([] if role is None else [markers[role]])
        tokens.extend(setup.ids(text))

    if "repository" in markers:
        add("repository", "myproject\n")
    for name, text in other_files:
        add(*(("file", f"{name}\n") if "file" in markers else (None, "\n\n--- snippet ---\n\n")))
        add(None, text)
    if "file" in markers:
        add("file", "filename\n")
    add("prefix", prefix)
    add("suffix", suffix)
    add("middle", ())
    return tokens
