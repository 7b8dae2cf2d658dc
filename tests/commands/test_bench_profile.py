import pytest

import inferloom_cpu._program
from support import cli
from support.tiny_models import tiny_llama

SIZES = ["-p", 40, "-n", 5, "-r", 1, "-t", 1]
BANDWIDTH = 2e9


@pytest.fixture(autouse=True)
def known_bandwidth(monkeypatch):
    """Measuring it takes a gigabyte of memory."""
    monkeypatch.setattr(inferloom_cpu._program.CpuProgram, "read_bandwidth", lambda _: BANDWIDTH)


def test_a_profile_counts_every_matrix_once_in_each_step(tiny):
    (report,) = cli.run("bench", "-m", tiny.llama, *SIZES, "--profile", "--json").records

    tensors = tiny_llama(vocabulary=True).tensors
    matrices = [t for name, t in tensors.items() if len(t.shape) == 2 and "embd" not in name]
    weight_bytes = sum(matrix.nbytes for matrix in matrices)
    parameters = sum(matrix.row_count * matrix.columns for matrix in matrices)
    steps = 1 + 5  # the first token comes with a prompt
    decode = report["decode_profile"]
    assert sum(op["weight_bytes"] for op in report["prompt_profile"]) == weight_bytes
    assert sum(op["weight_bytes"] for op in decode) == steps * weight_bytes
    assert sum(op["operations"] for op in decode) == steps * 2 * parameters
    assert all(op["seconds"] > 0 for op in decode)
    assert report["read_bandwidth"] == BANDWIDTH


def test_the_profile_table_gives_shares_of_the_time_and_of_the_limit(tiny):
    _, prompt, decode, limit = cli.run("bench", "-m", tiny.t5, *SIZES, "--profile").out.split(
        "\n\n"
    )

    assert prompt.startswith("prompt") and decode.startswith("decode")
    name, _, time_share, read, limit_share, _ = decode.splitlines()[-1].split()
    assert (name, time_share) == ("all", "100.0%")
    assert float(limit_share.removesuffix("%")) == pytest.approx(float(read) / 2 * 100, abs=3)
    assert "2.0 GB/s" in limit


def test_a_backend_that_cannot_profile_says_so(tiny):
    message = cli.refusal("bench", "-m", tiny.llama, *SIZES, "--profile", "--backend", "numpy")

    assert "cannot time its ops" in message
