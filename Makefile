# Each target sets up .venv first. To develop against another torch: make test TORCH=torch==2.14.1
PYTHON ?= python3
TORCH ?= torch==2.13.0
NEWEST_TORCH := torch==2.16.0

BIN := .venv/bin
INSTALLED := .venv/installed-$(firstword $(shell echo '$(TORCH)' | cksum))
WITH_TOOLS := $(INSTALLED)-dev

.PHONY: demo tools test test-slow newest test-newest lint format

demo: $(INSTALLED)
	$(BIN)/meshfuse demo

tools: $(WITH_TOOLS)

# Idle OpenMP threads must not spin on the cores of the other test processes.
test test-slow test-newest: export OMP_WAIT_POLICY := passive
PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test: tools
	$(BIN)/python $(PYTEST) -m 'not slow'

test-slow: tools
	$(BIN)/python $(PYTEST) -m slow

newest: tools
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-newest
	$(BIN)/uv pip install --quiet --python .venv-newest '$(NEWEST_TORCH)' --editable '.[dev]'

test-newest: newest
	.venv-newest/bin/meshfuse demo
	.venv-newest/bin/python $(PYTEST) tests/frontend

lint: tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: tools
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install '$(TORCH)' --editable .
	rm -f .venv/installed-*
	touch $@

$(WITH_TOOLS): $(INSTALLED)
	$(BIN)/python -m pip install '$(TORCH)' --editable '.[dev]'
	touch $@
