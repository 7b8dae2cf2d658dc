import pytest

from support import cli
from support.adapters import random_adapter
from support.references import load
from support.tiny_models import tiny_bert, tiny_llama, write_gguf


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    llama, bert = tiny_llama(vocabulary=True), tiny_bert(vocabulary=True)
    made = {
        "bert": bert,
        "for-bert": random_adapter(bert)[0],
        "llama": llama,
        "first": random_adapter(llama)[0],
        "second": random_adapter(llama, seed=1)[0],
    }
    return {name: write_gguf(each, folder / f"{name}.gguf") for name, each in made.items()}


def test_a_single_adapter_applies_and_several_need_a_choice(files):
    generate = ["generate", "-m", files["llama"], "-p", "a", "-n", 6, "--temp", 0, "--json"]
    both = ["--lora", files["first"], "--lora", f"other={files['second']}"]
    with load(files["llama"], "cpu", adapters={n: files[n] for n in ("first", "second")}) as model:
        texts = {
            n: model.generate("a", max_tokens=6, temperature=0, adapter=n).text
            for n in (None, "first", "second")
        }
    assert len(set(texts.values())) == 3
    assert cli.run(*generate, *both[:2]).records[0]["text"] == texts["first"]
    assert cli.run(*generate, *both, "--adapter", "other").records[0]["text"] == texts["second"]
    assert "--adapter: first, other" in cli.refusal(*generate, *both, code=2)
    assert "--adapter: first, other" in cli.refusal(*generate, *both, "--adapter", "", code=2)
    assert "Two adapters are named" in cli.refusal(*generate, *both[:2] * 2, code=2)
    assert "is an adapter" in cli.refusal("generate", "-m", files["first"], "-p", "a")


def test_a_run_does_not_resume_with_another_adapter(files, tmp_path):
    lines, output, adapter = tmp_path / "in.txt", tmp_path / "out.jsonl", tmp_path / "a.gguf"
    lines.write_text("tea\n" + "x" * 300)
    adapter.write_bytes(files["for-bert"].read_bytes())
    embed = ["embed", "-m", files["bert"], "--lines", lines, "-o", output, "--lora", adapter]
    cli.run(*embed, code=1)
    assert "Trying again" in cli.run(*embed, "--resume", code=1).err
    write_gguf(random_adapter(tiny_bert(vocabulary=True), seed=1)[0], adapter)
    assert "a different model" in cli.refusal(*embed, "--resume")
