# Each target sets up .venv first. To develop against another torch: make test TORCH=torch==2.14.1
PYTHON ?= python3
TORCH ?= torch==2.13.0

BIN := .venv/bin
INSTALLED := .venv/installed-$(firstword $(shell echo '$(TORCH)' | cksum))

.PHONY: demo test lint format

demo: $(INSTALLED)
	$(BIN)/meshfuse demo

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install '$(TORCH)' --editable '.[dev]'
	rm -f .venv/installed-*
	touch $@
