PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
PEERS := build/peers

.PHONY: demo test test-fast check-install install lint bench bench-full minatar constraints

demo: .venv/.product
	$(BIN)/offline-replay demo $(ARGS)

test: install
	$(BIN)/python -m compileall -q offline_replay
	$(PYTEST) $(ARGS)

test-fast: install
	$(PYTEST) tests/replay tests/storage/formats/writing tests/storage/test_frame_store.py $(ARGS)

check-install:
	PYTHON=$(PYTHON) bash tests/check_install.sh

install: .venv/.dev

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install $(PEERS)
	PYTHONPATH=$(PEERS) $(BIN)/python -m benchmarks.sampling $(ARGS)

minatar: install $(PEERS)
	PYTHONPATH=$(PEERS) $(BIN)/python -m benchmarks.minatar $(ARGS)

bench-full: install
	$(BIN)/python -m benchmarks.full_scale $(ARGS)

# Dopamine asks for the OpenCV that needs libGL. The headless one has the same files, so it
# goes in last, over them.
.venv/.product: setup.py constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@echo "Installing offline_replay and its dependencies into .venv. This takes a few minutes."
	$(PIP) install --constraint constraints.txt --editable .
	$(PIP) install --constraint constraints.txt --force-reinstall --no-deps opencv-python-headless
	touch $@

.venv/.dev: .venv/.product
	@echo "Installing the extras and the test tools."
	$(PIP) install --constraint constraints.txt --editable ".[dev]"
	touch $@

# In a folder of their own, because d3rlpy and Dopamine want different releases of gym.
$(PEERS): benchmarks/peers.txt | install
	rm -rf $@
	$(PIP) install --no-deps --target $@ --requirement $<

# Pins the newest releases for every supported Python. PyTorch stays where it is.
# Release 0.7.0 of ml-dtypes works, but adds over half a second to every import of JAX.
constraints: install
	$(PIP) install uv
	(echo opencv-python-headless; echo 'ml-dtypes!=0.7.0'; grep '^torch==' constraints.txt) \
	  | $(BIN)/uv pip compile --quiet --universal --python-version 3.10 --upgrade \
	  --no-header --no-annotate --extra dev --output-file constraints.txt setup.py - > /dev/null
