"""Turn a sentence into a validated Pydantic object. Needs `pip install pydantic`.

    python extract.py "Marie Curie was born in Warsaw in 1867."

The grammar guarantees the shape of the answer. Whether its content is true depends on the model.
"""

import argparse

import pydantic

import inferloom


class Birth(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=60)
    city: str = pydantic.Field(max_length=60)
    year: int = pydantic.Field(ge=1000, le=2100)


def extract(model: inferloom.Model, text: str) -> Birth:
    request = f"{text}\n\nGive the person's name, and the city and year of birth, as JSON."
    done = model.chat(
        [{"role": "user", "content": request}],
        json_schema=Birth,
        finish_json=True,  # close the object in time, whatever the model would like to go on with
        max_tokens=80,
        temperature=0,
    )
    return done.parsed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    with inferloom.load(arguments.model, quantize="q8_0") as model:
        print(extract(model, arguments.text).model_dump_json())
