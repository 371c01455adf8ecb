PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST ?= $(BIN)/pytest -q
# ARGS may choose no test of one lane, for which pytest exits with 5.
MAY_BE_EMPTY := $(if $(ARGS),|| test $$? = 5)
IN_LANES := -o testpaths=tests/lab -n 3 --dist loadgroup -p no:cacheprovider

.PHONY: demo quick test test-computing test-processes test-saturating test-local test-lab test-long lint docs picture soak bench lab lab-down clean

demo: $(VENV)/.installed
	@$(BIN)/swarmctl demo

# The model, the simulator, and real processes for the clients and the main commands.
QUICK := tests/model tests/protocol tests/api tests/sim tests/client tests/ops/lifecycle/test_local_swarm.py \
	$(addprefix tests/cli/commands/test_,reads_and_writes.py contention_report.py backup.py)

quick: $(VENV)/.installed-dev
	$(BIN)/python -m tests.sim --first 0 --count 100
	$(BIN)/pytest -q -n 3 --dist loadfile --ignore tests/sim/test_seeds.py $(QUICK)

test: $(VENV)/.installed-dev
	@$(MAKE) --no-print-directory --keep-going --jobs=3 test-computing test-processes

test-computing: $(VENV)/.installed-dev
	nice -n 19 $(PYTEST) -m computing -n 2 $(ARGS) $(MAY_BE_EMPTY)

# These mostly wait for processes and timers, so more run at once than there are cores.
# The kinds take turns: a swarm uses CPU for as long as it is up, so tests that hold each other up cost more in all.
test-processes: test-saturating
	@$(MAKE) --no-print-directory --keep-going test-local test-lab

test-saturating: $(VENV)/.installed-dev
	$(PYTEST) -m saturating $(ARGS) $(MAY_BE_EMPTY)

test-local: $(VENV)/.installed-dev
	$(PYTEST) -m "not lab and not saturating and not computing" -n 4 --dist loadfile $(ARGS) $(MAY_BE_EMPTY)

test-lab: $(VENV)/.installed-dev
	$(PYTEST) -m "lab and not long" $(IN_LANES) $(ARGS) $(MAY_BE_EMPTY)

test-long: $(VENV)/.installed-dev
	TEST_AGENTS=50 $(PYTEST) -m "sized and not lab" $(ARGS) $(MAY_BE_EMPTY)
	TEST_AGENTS=50 $(PYTEST) -m "lab and (long or sized)" $(IN_LANES) $(ARGS) $(MAY_BE_EMPTY)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-dev
	$(BIN)/python scripts/command_reference.py

picture: $(VENV)/.installed
	$(BIN)/python scripts/readme_picture.py

soak: $(VENV)/.installed-dev
	$(BIN)/python -m tests.sim $(ARGS)

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

lab: $(VENV)/.installed-dev
	$(BIN)/python -m tests.lab up

lab-down: $(VENV)/.installed-dev
	$(BIN)/python -m tests.lab down

clean:
	rm -rf $(VENV) build dist *.egg-info .*_cache .hypothesis

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "swarmctl needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@ $(VENV)/.installed
