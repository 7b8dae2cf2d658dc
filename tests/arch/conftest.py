import functools
import shutil

import pytest


@pytest.fixture(scope="module")
def saved(save_variant, tmp_path_factory):
    """Gives a variant's folder, and transformers' logits for it.

    The test module says how to save one, in its fixture `save_variant`.
    """

    @functools.cache
    def save(variant):
        folder = tmp_path_factory.mktemp("model")
        return folder, save_variant(variant, folder)

    return save


@pytest.fixture
def copied(saved, tmp_path):
    return lambda variant: shutil.copytree(saved(variant)[0], tmp_path / "copy")
