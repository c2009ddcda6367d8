PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint benchmark gpu

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch .venv/installed $@

demo: .venv/installed
	$(BIN)/prefixscore score examples/questions.jsonl out/demo --overwrite \
		--model HuggingFaceTB/SmolLM2-135M --gold-column gold
	@$(BIN)/python examples/show_answers.py out/demo

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks.speed

# Installs and downloads nothing: it runs the checkout with the Python that the GPU host has.
gpu: export PYTHONPATH := $(CURDIR)/src
gpu: export HF_HUB_OFFLINE := 1
gpu:
	$(PYTHON) -m pytest tests/engine/test_fused.py tests/engine/test_gpu.py
	$(PYTHON) -m benchmarks.gpu $(GPU_FLAGS)
