PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup --durations 12

.PHONY: install demo test test-slow test-cluster test-long test-gpu lint docs lock

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "modelyard needs Python 3.11 or newer. Try: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install $(PIP_FLAGS) --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/modelyard demo

# These tests spend a quarter of their time waiting, so a third worker keeps two cores busy.
test: install
	$(PYTEST) -n 3 -m 'not slow and not cluster and not long'

test-slow: install
	$(PYTEST) -m 'slow and not cluster and not long'

test-cluster: install
	tests/cluster/install-servers
	$(PYTEST) -m cluster

test-long: install
	$(PYTEST) -m long

test-gpu: install
	@$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU here, so there is nothing to test.")'
	$(BIN)/pytest -rP -m gpu tests/test_gpu.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m docs.generate

# Keeps the pins that still fit pyproject.toml. To move one: make lock LOCK_FLAGS='--upgrade-package trl'
lock:
	test -x build/lock/bin/uv || { $(PYTHON) -m venv build/lock && build/lock/bin/pip install --quiet uv; }
	build/lock/bin/uv pip compile pyproject.toml --extra dev --extra linear-attention --universal --python-version 3.11 --quiet \
		--no-annotate --custom-compile-command 'make lock' --output-file constraints.txt $(LOCK_FLAGS)
