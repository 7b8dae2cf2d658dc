"""Find Python functions by what they do.

    python code_search.py FOLDER "parse a date from a string"

MiniLM is small and good enough for a try; jinaai/jina-embeddings-v2-base-code is made for code.
"""

import argparse
import ast
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import inferloom


def functions_in(folder: Path) -> Iterator[tuple[str, str]]:
    """Yield each function's place and source."""
    for path in sorted(folder.rglob("*.py")):
        try:
            tree = ast.parse(path.read_bytes())
        except SyntaxError as error:
            print(f"Leaving out {path}: {error}", file=sys.stderr)
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                yield f"{path}:{node.lineno} {node.name}", ast.unparse(node)


def search(model: inferloom.Model, folder: Path, query: str) -> list[tuple[float, str]]:
    """Score each function by its best piece, since a long one does not fit the model whole."""
    pieces = [
        (place, piece)
        for place, source in functions_in(folder)
        for piece in model.tokenizer.split(source, max_tokens=model.info.context, overlap=32)
    ]
    vectors = model.embed([piece for _, piece in pieces], normalize=True)
    similarities = vectors @ model.embed(query, normalize=True)
    best: dict[str, float] = {}
    for index in np.argsort(-similarities):
        best.setdefault(pieces[index][0], float(similarities[index]))
    return [(similarity, place) for place, similarity in best.items()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("query")
    parser.add_argument("-m", "--model", default="sentence-transformers/all-MiniLM-L6-v2")
    arguments = parser.parse_args()
    with inferloom.load(arguments.model) as model:
        for similarity, place in search(model, arguments.folder, arguments.query)[:5]:
            print(f"{similarity:.3f} {place}")
