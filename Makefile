PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test quick lint soak bench

install: $(INSTALLED)

# The pins are constraints, so pip takes only what this platform and this Python need.
$(INSTALLED): pyproject.toml infra/requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Baton needs Python 3.11 or later. Set PYTHON.")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint infra/requirements.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/baton run demo

test: $(INSTALLED)
	$(BIN)/pytest

quick: $(INSTALLED)
	$(BIN)/pytest -m 'not slow'

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(INSTALLED)
	$(BIN)/python benchmarks/soak.py

# BENCH takes options, such as BENCH='--only ppo --rounds 1'. TRL has had no PPO since 1.12.
bench: $(INSTALLED) .bench/trl-1.12
	$(BIN)/python -m benchmarks.speed $(BENCH)

.bench/trl-1.12: | $(INSTALLED)
	$(BIN)/pip install --no-deps --target $@ trl==1.12.0
