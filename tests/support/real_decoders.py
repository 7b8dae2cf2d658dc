"""What transformers makes of real text with a real decoder, worked out once for all tests."""

import functools

import attrs
import numpy as np

from support import assets, references

GREEDY_TOKENS = 16


@attrs.frozen
class Expected:
    ids: list[int]
    logits: np.ndarray
    prompt: list[int]
    greedy: list[int]

    def check(self, model):
        references.assert_same_distributions(self.logits, model.logits(self.ids))
        done = model.generate(self.prompt, max_tokens=GREEDY_TOKENS, temperature=0)
        assert done.tokens == self.greedy


@functools.cache
def expected(repository):
    from transformers import AutoTokenizer

    folder = assets.hub_folder(repository)
    text = " ".join(references.wikitext_paragraphs()[:3])
    ids = AutoTokenizer.from_pretrained(folder).encode(text)[:200]
    assert len(ids) == 200
    model = references.pretrained("AutoModelForCausalLM", folder)
    greedy = references.continuation(model, ids[:20], max_new_tokens=GREEDY_TOKENS)
    return Expected(ids, references.forward(model, ids), ids[:20], greedy)
