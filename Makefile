PYTHON ?= python3
BIN := .venv/bin
# One process for each core, with one thread each. A file's tests stay together to share fixtures.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --dist loadfile
FLOORS ?= build/floors

.PHONY: install demo test test-fast test-floors lint benchmark experiments

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/certmark demo

test: install
	$(PYTEST) $(ARGS)

test-fast: install
	$(PYTEST) -m 'not slow' $(ARGS)

# The fast tests in a fresh environment, with each `NAME>=VERSION` of pyproject.toml at that version.
test-floors:
	$(PYTHON) -m venv --clear $(FLOORS)
	sed -n '/^dependencies/,/^dev/p' pyproject.toml | grep -o '"[^"]*>=[0-9.]*' \
		| sed 's/"//; s/\[.*\]//; s/>=/==/' > $(FLOORS)/floors.txt
	$(FLOORS)/bin/python -m pip install --quiet -r $(FLOORS)/floors.txt --editable '.[dev,mlflow]'
	OMP_NUM_THREADS=1 $(FLOORS)/bin/pytest -m 'not slow' $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install
	$(BIN)/python -m benchmarks $(ARGS)

experiments: install
	$(BIN)/python -m experiments $(ARGS)
