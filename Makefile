PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

# A process for each core, with one thread each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=logical --maxprocesses=8 --dist=loadgroup

.PHONY: demo test test-extended test-manual test-slow lint

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/qplug run --model vit-base --backends dense,int4:method=nearest

test: $(INSTALLED)
	$(PYTEST) -m 'not slow and not extended' --durations=15

test-extended: $(INSTALLED)
	$(PYTEST) -m extended --durations=15

# The quicker part of test-slow.
test-manual: $(INSTALLED)
	$(PYTEST) -m slow tests/test_manual.py

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow --timeout=1800

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
