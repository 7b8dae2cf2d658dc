import importlib.metadata
import importlib.resources


def test_every_package_is_marked_as_typed():
    packages = importlib.metadata.distribution("inferloom").read_text("top_level.txt").split()

    assert {"inferloom", "inferloom_llama"} <= set(packages)
    assert [p for p in packages if not (importlib.resources.files(p) / "py.typed").is_file()] == []
