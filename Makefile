# Every target makes the environment that it needs. docs/development.md describes them.

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?

C_SOURCES := $(shell find plugins -name '*.c' -o -name '*.h')
TOX := .venv-tox/bin/tox

.PHONY: run dev test test-slow clean

run: .venv/.installed
	.venv/bin/inferloom chat -m '$(MODEL)' --quantize q8_0 -n 256 -p '$(PROMPT)'

dev: .venv/.developing

test: $(TOX)
	$(TOX) run

test-slow: $(TOX)
	$(TOX) run -e slow

clean:
	rm -rf .venv .venv-tox .tox build dist *.egg-info plugins/*/*/_native.*.so

.venv/.installed: pyproject.toml setup.py $(C_SOURCES)
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --editable .
	touch $@

.venv/.developing: .venv/.installed
	.venv/bin/python -m pip install --quiet 'pip>=25.1'
	.venv/bin/python -m pip install --quiet --editable '.[server,ray,plot]' \
		$(addprefix --group ,test reference benchmark lint type)
	touch $@

$(TOX):
	$(PYTHON) -m venv .venv-tox
	.venv-tox/bin/python -m pip install --quiet 'tox>=4.22'
