# Each target makes the environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
EXTRAS := train,formats,http,hub,lora,gguf,ray,s3,tensorboard,wandb,dev
# Each worker takes a run of neighbouring tests, so that few fixtures are built twice.
PYTEST := pytest --numprocesses auto --maxprocesses 4 --dist worksteal --quiet
AREAS = $(foreach name,$(AREA),$(or $(wildcard tests/$(name) tests/test_$(name).py tests/*/test_$(name).py),\
    $(error There is no area $(name). Name a folder of tests/, or a file without test_ and .py)))
TOKENIZERS ?= openai-community/gpt2 google-bert/bert-base-uncased HuggingFaceTB/SmolLM2-135M-Instruct \
    answerdotai/ModernBERT-base FacebookAI/xlm-roberta-base google-t5/t5-small unigram
# These need nothing but a text.
BENCHMARKS ?= $(addprefix preparing.,examples scale cluster memory) \
    $(addprefix corpora.,loading planning cerebras viewer) training.speed
COLAB ?= .venv-colab
DEVICE ?= cuda
# What `make gpu` needs, and a machine that has torch and transformers may still lack.
GPU_WHEELS := accelerate backports.zstd deflate execnet ftfy gigatoken hypothesis iniconfig msgspec \
    nanotoken peft platformdirs pluggy psutil pytest pytest-timeout pytest-xdist sortedcontainers \
    wcwidth xxhash zlib-ng
GPU_PYTHON ?= 3.12

.PHONY: demo bytecode quick test test-slow test-thorough test-colab test-xla gpu gpu-wheels lint keywords bench

demo: $(VENV)/.train
	$(BIN)/python examples/demo.py build/demo

# The tests start hundreds of processes, which may have been told to keep no bytecode.
bytecode: $(VENV)/.dev
	$(BIN)/python -m compileall -q src

# The tests that start no process and take little time. docs/architecture.md explains the tiers.
quick: $(VENV)/.dev
	$(BIN)/$(PYTEST) -m quick $(AREAS)

# The quick and medium tiers, or some folders and files of them: make test AREA="read resume".
test: bytecode
	$(BIN)/$(PYTEST) -m "not slow and not thorough" $(AREAS)

# The slow tier, or one group of it: make test-slow GROUP=ray.
# A file's tests stay on one worker, so that only one starts its cluster or builds its inputs.
test-slow: bytecode
	$(BIN)/$(PYTEST) --dist loadfile -m "slow$(if $(GROUP), and $(GROUP))" $(AREAS)

# Installs and other long checks. Run this and test-colab before a release.
test-thorough: $(VENV)/.dev
	$(BIN)/$(PYTEST) -m thorough

# The quick, medium and slow tiers on Python 3.13 with Colab's libraries. It needs micromamba.
# tests/release is left out, since it installs other versions.
test-colab: $(COLAB)/.dev
	$(COLAB)/bin/$(PYTEST) --ignore tests/release $(TESTS)

# --device xla, on its CPU back end. It needs micromamba.
test-xla:
	tests/xla/run.sh

# The tests and figures that need a GPU, or some: make gpu PARTS="t4 speed" MINUTES=9.
gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu.py $(DEVICE) $(PARTS)

# Run this beforehand for a GPU machine without a network, and take build/wheels along.
gpu-wheels:
	rm -rf build/wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --constraint constraints.txt \
	    --python-version $(GPU_PYTHON) $(foreach glibc,2014 _2_17 _2_28,--platform manylinux$(glibc)_x86_64) \
	    --dest build/wheels $(GPU_WHEELS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# After a change to the settings: what editors and type checkers know of the options, and their page.
keywords: $(VENV)/.dev
	$(BIN)/python scripts/keywords.py
	$(BIN)/python scripts/options_page.py

# TEXT is a JSON Lines file with a "text" field, of about 100 MB once decompressed.
bench: $(VENV)/.dev
	$(if $(TEXT),,$(error Name the text: make bench TEXT=english.jsonl.zst))
	$(BIN)/python -m benchmarks.preparing.speed "$(TEXT)" $(TOKENIZERS) --bare 1
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name "$(TEXT)" || exit; done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.train: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[train]"
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$(EXTRAS)]"
	touch $@ $(VENV)/.train

# Colab has torch 2.11. This is the nearest build for the CPU on conda-forge.
$(COLAB)/bin/python:
	micromamba create --quiet --yes --prefix $(abspath $(COLAB)) --channel conda-forge \
	    python=3.13 "pytorch=2.10.0=cpu_generic*" numpy=2.1 pip

# Later releases of Megatron, whose reader the tests use, need Triton.
$(COLAB)/.dev: pyproject.toml constraints.txt constraints-colab.txt | $(COLAB)/bin/python
	$(COLAB)/bin/python -m pip install --quiet --constraint constraints-colab.txt \
	    --editable ".[$(EXTRAS)]" torchao $$(grep ^megatron-core constraints.txt)
	touch $@
