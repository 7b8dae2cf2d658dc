"""Reading JSON files, with errors that name the file and the cause."""

import json
import os
from typing import Any

from inferloom.errors import InferloomError, InvalidInput
from inferloom_files._placeholders import refuse_placeholder
from inferloom_files._text import read_text


def read_json(path: str | os.PathLike[str], error: type[InferloomError] = InvalidInput) -> Any:
    text = read_text(path, error)
    refuse_placeholder(path, text, error)
    try:
        return json.loads(text)
    except RecursionError:
        raise error(f"{path} is nested too deeply to be read as JSON.") from None
    except ValueError as cause:
        raise error(f"{path} is not valid JSON: {cause}.") from None


def read_json_object(
    path: str | os.PathLike[str], error: type[InferloomError] = InvalidInput
) -> dict[str, Any]:
    content = read_json(path, error)
    if not isinstance(content, dict):
        raise error(f"{path} must hold a JSON object.")
    return content
