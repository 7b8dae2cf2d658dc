"""BERT and its successors, as sentence encoders, cross-encoders and classifiers."""

from inferloom import Architecture, hookimpl
from inferloom_bert import _bert, _eurobert, _modernbert, _mpnet, _nomic


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    families = {
        "bert": (_bert, ("bert", "roberta", "xlm-roberta", "distilbert")),
        "mpnet": (_mpnet, ("mpnet",)),
        "modern-bert": (_modernbert, ("modernbert",)),
        "nomic-bert": (_nomic, ("nomic_bert",)),
        "eurobert": (_eurobert, ("eurobert",)),
    }
    return [
        Architecture(
            name=name,
            model_types=model_types,
            build=family.build,
            from_huggingface=family.from_huggingface,
        )
        for name, (family, model_types) in families.items()
    ]
