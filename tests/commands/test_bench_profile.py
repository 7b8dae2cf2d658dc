import pytest

from inferloom_cpu._program import CpuProgram
from support import cli
from support.tiny_models import tiny_llama

SIZES = ["-p", 40, "-n", 5, "-r", 1, "-t", 1]
BANDWIDTH = 2e9


@pytest.fixture(autouse=True)
def known_bandwidth(monkeypatch):
    """Measuring it takes a gigabyte of memory."""
    monkeypatch.setattr(CpuProgram, "read_bandwidth", lambda _: BANDWIDTH)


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
    assert {op["arithmetic"] for op in decode if op["operations"]} == {"float32"}
    assert min(report["arithmetic_rates"][name] for name in ("int8", "float32")) > 0


@pytest.mark.parametrize(("rate", "column", "limit"), [(1e15, 3, 2), (1e7, 4, 0.01)])
def test_the_profile_table_gives_the_share_of_the_nearer_limit(
    tiny, monkeypatch, rate, column, limit
):
    monkeypatch.setattr(CpuProgram, "arithmetic_rates", lambda _: {"float32": rate})

    *_, decode, limits = cli.run("bench", "-m", tiny.t5, *SIZES, "--profile").out.split("\n\n")

    cells = decode.replace(",", "").splitlines()[-1].split()
    assert (cells[0], cells[2]) == ("all", "100.0%")
    rounding = 0.06 if column == 3 else 0.51
    share = float(cells[-1].removesuffix("%")) / 100
    assert share * limit == pytest.approx(float(cells[column]), abs=rounding + limit / 200)
    assert "2.0 GB/s" in limits and "GOP/s in float32" in limits


def test_a_profile_tells_what_threads_can_share_from_what_they_cannot(tiny):
    flags = ["-m", tiny.llama, "-p", 200, "-n", 5, "-r", 1, "-t", 2, "--profile"]
    (report,) = cli.run("bench", *flags, "--json").records

    prompt, decode = (
        {op["name"]: op["serial_seconds"] / op["seconds"] for op in report[f"{test}_profile"]}
        for test in ("prompt", "decode")
    )
    assert prompt["attend"] < 1 == prompt["between ops"] == decode["read_out"]
    share, speedup = report["decode_scaling"].values()
    assert 0 < share <= 1 and speedup == pytest.approx(1 / (share + (1 - share) / 8))
    assert "of the decode test ran on one thread" in cli.run("bench", *flags).out


def test_a_backend_that_cannot_profile_says_so(tiny):
    message = cli.refusal("bench", "-m", tiny.llama, *SIZES, "--profile", "--backend", "numpy")

    assert "cannot time its ops" in message
