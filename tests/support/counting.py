"""Counts the work that goes into preparing a request."""

from collections import Counter

from inferloom.chat import ChatTemplate, _messages


def counting_preparation(model, monkeypatch, size=lambda text: 1):
    """How often messages are checked and the template rendered, and `size` of what is tokenized."""
    counts = Counter()

    def count(name, owner, attribute, amount=lambda first: 1):
        function = getattr(owner, attribute)

        def counted(first, *others, **keywords):
            counts[name] += amount(first)
            return function(first, *others, **keywords)

        monkeypatch.setattr(owner, attribute, counted)

    count("checked", _messages, "_check_messages")
    count("rendered", ChatTemplate, "_render")
    count("tokenized", model.tokenizer, "encode_marked", size)
    return counts
