import pytest

import inferloom
from support import serving
from support.tiny_encoders import tiny_classifier
from support.tiny_models import tiny_bert, tiny_t5


@pytest.fixture(scope="session")
def models():
    others = {
        "t5": tiny_t5(vocabulary=True),
        "bert": tiny_bert(vocabulary=True),
        "reranker": tiny_bert(vocabulary=True, reranker=True),
        "classifier": tiny_classifier(vocabulary=True),
    }
    loaded = {"llama": serving.scripted_llama()}
    loaded |= {name: inferloom.load(checkpoint, threads=1) for name, checkpoint in others.items()}
    yield loaded
    for model in loaded.values():
        model.close()


@pytest.fixture(scope="session")
def llama(models):
    return models["llama"]


@pytest.fixture(scope="session")
def server(models):
    with serving.serve(models) as client:
        yield client


@pytest.fixture(scope="session")
def client(server):
    with server.openai() as official:
        yield official
