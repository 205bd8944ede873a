PYTHON ?= python3
VENV ?= .venv
# One more than two cores, since many tests wait for a timeout.
JOBS ?= 3
MARKERS ?= not slow
BIN := $(VENV)/bin

.PHONY: demo test lint soak bench gpu-check install

demo: install
	$(BIN)/moro-tui --demo || [ $$? -eq 75 ]

test: install
	$(BIN)/python -m compileall -q moro_core moro_tui  # for the many processes, even where Python writes no bytecode
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(JOBS) --dist worksteal -m '$(MARKERS)' $(FLAGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: install
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/soak.py $(FLAGS)

bench: install
	$(if $(DATA),,$(error Name a data file: make bench DATA=chats.jsonl [FLAGS='--device cuda:0']))
	$(BIN)/python benchmarks/speed.py $(DATA) $(FLAGS)

# It installs nothing, since the machine may have no network: PYTHON is the one with your build of PyTorch.
gpu-check:
	PYTHONPATH=$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) benchmarks/gpu_check.py $(FLAGS)

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
