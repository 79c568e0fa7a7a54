PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
READY_FOR_TESTS := .venv/ready-for-tests

.PHONY: train test test-all lint bench docs

train: $(READY)
	$(BIN)/covey train ppo CartPole-v1
	@echo "To see the curves: $(BIN)/tensorboard --logdir runs"

test: $(READY_FOR_TESTS)
	$(BIN)/pytest -m "not slow"

test-all: $(READY_FOR_TESTS)
	$(BIN)/pytest

lint: $(READY_FOR_TESTS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/pip install -c constraints.txt -e '.[bench]'
	$(BIN)/python benchmarks/speed.py

docs: $(READY)
	$(BIN)/python docs/make_settings.py > docs/settings.md

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(READY): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e '.[rllib,video]'
	touch $@

$(READY_FOR_TESTS): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e '.[rllib,test]'
	touch $@ $(READY)
