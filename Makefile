PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint test-llama-cpp test-ray

run: .venv/installed
	$(BIN)/ingle run HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Compiles llama.cpp, unless a built copy can be imported already or is in pip's cache.
test-llama-cpp: .venv/installed-dev
	$(BIN)/python -c "import llama_cpp" 2>/dev/null || $(BIN)/pip install -q -e ".[llama-cpp]"
	$(BIN)/pytest -n 2 -m llama_cpp

test-ray: .venv/installed-dev
	$(BIN)/pip install -q -e ".[ray]"
	$(BIN)/pytest -m ray

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
