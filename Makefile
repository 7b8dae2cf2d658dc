# Every target makes the environment that it needs. docs/development.md describes them.

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?
CUDA_EXTRA ?= cuda
EXAMPLES ?= 1000

C_SOURCES := $(shell find plugins -name '*.c' -o -name '*.h')
# tox sees only the Pythons on PATH, and pyenv keeps all but one off it.
PYENV_PATH := $(shell printf ':%s' "$$(pyenv root 2> /dev/null)"/versions/3.1[1-9]*/bin)
TOX := PATH="$$PATH$(PYENV_PATH)" .venv-tox/bin/tox
DEV := .venv/bin/python
# Where there is no network, GPU_PYTHON names a Python that has CuPy already.
GPU := $(or $(GPU_PYTHON),.venv-gpu/bin/python)
GPU_READY := $(if $(GPU_PYTHON),,.venv-gpu/.installed)
GPU_CHECK := $(GPU) tests/backends/gpu_check.py
OTHER_BUILDS := $(DEV) tests/backends/cpu/other_builds.py

.PHONY: run dev test test-slow test-cross test-sanitize fuzz soak bench test-gpu bench-gpu clean

run: .venv/.installed
	.venv/bin/inferloom chat -m '$(MODEL)' --quantize q8_0 -n 256 -p '$(PROMPT)'

dev: .venv/.developing

test: .venv-tox/.installed
	$(TOX) run

test-slow: .venv-tox/.installed
	$(TOX) run -e slow,cuda13

test-cross: dev
	$(OTHER_BUILDS) neon i8mm no-avx avx512 clang

test-sanitize: dev
	$(OTHER_BUILDS) sanitized

fuzz: export INFERLOOM_FUZZ_EXAMPLES = $(EXAMPLES)
fuzz: dev
	$(OTHER_BUILDS) fuzzed
	$(DEV) -m pytest tests/commands/server/test_fuzz.py

soak: dev
	$(DEV) benchmarks/serving_soak.py $(SOAK)

bench: dev
	$(if $(LLAMA_CPP),,$(error Set LLAMA_CPP to a llama.cpp tree with a native build))
	$(DEV) benchmarks/speed_table.py --llama-cpp '$(LLAMA_CPP)'
	$(DEV) benchmarks/llama_memory.py --llama-cpp '$(LLAMA_CPP)'

test-gpu: $(GPU_READY)
	$(GPU_CHECK) --only cuda

bench-gpu: $(GPU_READY)
	$(GPU_CHECK) --only benchmark

clean:
	rm -rf .venv .venv-* .gpu-wheels .tox build dist *.egg-info plugins/*/*/_native.*.so

.venv/.installed: pyproject.toml setup.py $(C_SOURCES)
	$(PYTHON) -m venv .venv
	$(DEV) -m pip install --quiet --editable .
	touch $@

.venv/.developing: .venv/.installed
	$(DEV) -m pip install --quiet 'pip>=25.1'
	$(DEV) -m pip install --quiet --editable '.[server,ray,plot]' \
		$(addprefix --group ,test reference emulated-cuda benchmark lint type)
	touch $@

.venv-gpu/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-gpu
	$(GPU) -m pip install --quiet 'pip>=25.1'
	$(GPU) -m pip install --quiet --editable '.[$(CUDA_EXTRA)]' --group test
	touch $@

.venv-tox/.installed:
	$(PYTHON) -m venv .venv-tox
	.venv-tox/bin/python -m pip install --quiet 'tox==4.71.*'
	touch $@
