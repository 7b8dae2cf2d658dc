import json
import subprocess
import sys

import pytest

from support import assets

pytestmark = pytest.mark.reference


def run(script, *arguments, stdin=""):
    command = [sys.executable, assets.ROOT / "examples" / "applications" / script, *arguments]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_code_search_puts_the_right_function_first(tmp_path):
    long_body = "".join(f"    total += weights[{index}]\n" for index in range(100))
    (tmp_path / "things.py").write_text(
        f"def add_up(weights):\n    total = 0\n{long_body}    return total\n"
        "def deliver(message, address):\n    smtplib.SMTP().sendmail(SENDER, address, message)\n"
        "def area(radius):\n    return math.pi * radius**2\n"
    )

    lines = run("code_search.py", tmp_path, "send an email").stdout.splitlines()

    assert lines[0].endswith(" deliver")
    assert len(lines) == 3


def test_translation_keeps_one_line_for_each_line():
    done = run("translate.py", "German", stdin=f"\n{'word ' * 600}\nThe house is wonderful.\n")

    assert done.stdout == "\n\nDas Haus ist wunderbar.\n"
    assert "Line 2" in done.stderr and "exceed the context" in done.stderr


def test_extraction_gives_a_valid_object():
    done = run("extract.py", "Marie Curie was born in Warsaw in 1867.")

    assert json.loads(done.stdout) == {"name": "Marie Curie", "city": "Warsaw", "year": 1867}
