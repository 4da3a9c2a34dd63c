MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# A GPU gets the torch that the kernels were measured with; other machines cover a newer one.
# Triton is named because a CPU build of torch brings none, and the kernel tests need it.
ifeq ($(shell command -v nvidia-smi),)
TORCH ?= torch==2.13.0
TRITON ?= triton==3.7.1
else
TORCH ?= torch==2.11.0
TRITON ?= triton==3.6.0
endif

# The tests start dozens of interpreters. Unless the first may save its bytecode, each compiles torch again.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: serve test test-all lint

serve: $(VENV)/.serve
	$(BIN)/fp8-server serve --model-id $(MODEL) --quantize fp8 $(ARGS)

test: lint
	$(PYTEST) -m "not slow"

test-all: lint
	$(PYTEST)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.serve: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' --editable .
	touch $@

$(VENV)/.test: $(VENV)/.serve
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' '$(TRITON); sys_platform == "linux"' --editable '.[test,plot]'
	touch $@
