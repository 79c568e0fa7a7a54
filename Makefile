PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
READY_FOR_TESTS := .venv/ready-for-tests
NEWEST ?= .venv-newest
# A worker takes whole files, in the order of tests/conftest.py. WORKERS=0 runs all in one process.
WORKERS ?= 2
PYTEST = pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder

.PHONY: train test test-all test-gpu test-newest newest-venv bytecode lint bench docs

train: $(READY)
	$(BIN)/covey train ppo CartPole-v1
	@echo "To see the curves: $(BIN)/tensorboard --logdir runs"

test: bytecode
	$(BIN)/$(PYTEST) -m "not slow"

test-all: bytecode
	$(BIN)/$(PYTEST)

# It needs no extra, and without Ray skips one file. PY names a Python in which covey and pytest are installed.
test-gpu: $(if $(PY),,$(READY_FOR_TESTS))
	PYTHONHASHSEED=0 $(or $(PY),$(BIN)/python) -m pytest \
		--confcutdir tests/gpu tests/gpu --device cuda --report gpu-report.md

# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile covey again.
bytecode: $(READY_FOR_TESTS)
	$(BIN)/python -m compileall -q actors cluster covey learners

test-newest: newest-venv
	$(NEWEST)/bin/$(PYTEST) -m "not slow"

# What `pip install` gives a user today: no constraints, and no RLlib, which pins Gymnasium.
newest-venv:
	$(PYTHON) -m venv --clear $(NEWEST)
	$(NEWEST)/bin/pip install -e '.[test]'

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
	$(BIN)/pip install -c constraints.txt -e '.[plot,rllib,tune,video]'
	touch $@

$(READY_FOR_TESTS): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e '.[rllib,test]'
	touch $@ $(READY)
