"""What an architecture reads its tensors and settings through."""

import pytest

from inferloom import Checkpoint, Config, Tensor, Weights
from inferloom.errors import ModelFileError


def weights(*names):
    tensors = {name: Tensor.from_array(name, [1.0]) for name in names}
    return Weights(Checkpoint(source="model", metadata={}, tensors=tensors))


def test_tensor_without_a_suffix_is_read_and_counts_as_used():
    w = weights("blk.0.ssm_a", "blk.0.ssm_d")
    assert "ssm_a" in w["blk.0"]
    assert w["blk.0"]["ssm_a"].weight.name == "blk.0.ssm_a"
    assert w.unused() == ["blk.0.ssm_d"]


def test_suffixed_tensor_wins_and_leaves_its_bare_twin_unused():
    w = weights("sinks", "sinks.weight")
    assert w["sinks"].weight.name == "sinks.weight"
    assert w.unused() == ["sinks"]


def test_missing_tensor_is_named_with_its_usual_suffix():
    w = weights("blk.0.ssm_dt.bias")
    assert "blk.0" not in w
    assert "ssm_dt" not in w["blk.0"]
    with pytest.raises(ModelFileError, match=r"lacks the tensor 'blk\.0\.ssm_dt\.weight'"):
        _ = w["blk.0"]["ssm_dt"].weight


def test_defaults_rank_below_the_file_and_above_a_readers_default():
    plain = Config(source="model", values={"a.stated": 0, "a.null": None}, prefix="a.")
    c = plain.with_defaults({"stated": 1, "null": 2, "absent": 3}).with_defaults({"absent": 4})
    assert [c.number(key, 9) for key in ("stated", "null", "absent", "other")] == [0, 2, 4, 9]
    assert "absent" in c
    assert "absent" not in plain


@pytest.mark.parametrize(
    ("reader", "value", "expected"),
    [
        (Config.positive, 0, "above 0"),
        (Config.numbers, [], "a list of numbers"),
        (Config.numbers, [1, "2"], "a list of numbers"),
    ],
)
def test_wrong_value_is_named(reader, value, expected):
    with pytest.raises(ModelFileError, match=f"'key' is .* but must be {expected}"):
        reader(Config(source="model", values={"key": value}), "key")
