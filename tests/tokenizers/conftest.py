import pytest

import inferloom
from support import assets
from support.vocabularies import write_json


@pytest.fixture
def byt5(tmp_path):
    write_json(tmp_path, tokenizer_config={"tokenizer_class": "ByT5Tokenizer"}, config={})
    plugin = assets.ROOT / "examples" / "byt5" / "my_byt5.py"
    return inferloom.load_tokenizer(tmp_path, plugins=[plugin])
