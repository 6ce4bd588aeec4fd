BIN := .venv/bin
PACKAGES := client hardware pipeline model_repository runtime export supervisor gateway tuning deployment ops
# mypy finds the package `sdtriton` through a link to this folder.
MYPY_ROOT := .venv/mypy
# Python for a bare CUDA machine, which installs nothing and finds the package in the same way.
BARE_PYTHON = mkdir -p build/bare && ln -sfn ../.. build/bare/sdtriton && \
	PYTHONPATH="$(CURDIR)/build/bare$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(PYTHON),$(wildcard .venv-gpu/bin/python),python3)

.PHONY: install demo test test-fast test-slow test-models test-gpu test-gpu-worker lint bench bench-gpu bench-gateway bench-loras bench-peers bench-rtx bench-transformers soak soak-jobs docs

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@sh scripts/make-venv.sh .venv $(PYTHON)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[server,dev]'
	@touch $@

demo: install
	$(BIN)/ops demo

test: lint
	$(BIN)/pytest --numprocesses 3 --dist loadgroup -m 'not slow'

# All that needs no server and no export.
test-fast: lint
	$(BIN)/pytest tests/fast --numprocesses 2 -m 'not slow'

test-slow: install
	$(BIN)/pytest --numprocesses 3 --dist loadgroup -m slow

# Every family and adapter on real Triton. With SDTRITON_TEST_DATA, a full-size checkpoint too; FLAGS=--sdxl adds SDXL's.
test-models: install
	$(BIN)/pytest tests/models --timeout 7200 -rP $(FLAGS)

# In an environment of its own, since the two ONNX Runtimes overwrite each other.
test-gpu:
	@nvidia-smi --list-gpus 2>/dev/null | grep '^GPU' || { echo "make test-gpu needs an NVIDIA GPU, and nvidia-smi" \
		"shows none; run it on the GPU's machine, or run make test" >&2; exit 1; }
	@sh scripts/make-venv.sh .venv-gpu $(PYTHON)
	.venv-gpu/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[cuda,dev]'
	.venv-gpu/bin/ops doctor
	.venv-gpu/bin/pytest tests/gpu --confcutdir tests/gpu -k 'not rehearsal' --timeout 3600 -rP

test-gpu-worker:
	@$(BARE_PYTHON) -m pytest tests/gpu/test_worker.py --confcutdir tests/gpu -k 'not rehearsal' --disable-warnings $(FLAGS)

bench-gpu:
	@$(BARE_PYTHON) -m benchmarks.gpu $(FLAGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@mkdir -p $(MYPY_ROOT) && ln -sfn ../.. $(MYPY_ROOT)/sdtriton
	cd $(MYPY_ROOT) && ../bin/mypy --config-file sdtriton/pyproject.toml \
		$(foreach package,$(PACKAGES) benchmarks scripts,-p sdtriton.$(package))

bench-loras: install
	$(BIN)/python -m benchmarks.loras $(FLAGS)

bench-rtx: install
	$(BIN)/python -m benchmarks.rtx $(FLAGS)

bench-transformers: install
	$(BIN)/python -m benchmarks.diffusion_transformers $(FLAGS)

# A GPU's environment, if `make test-gpu` has made one.
bench-peers: install
	$(if $(wildcard .venv-gpu),.venv-gpu/bin,$(BIN))/python -m benchmarks.peers $(FLAGS)

bench-gateway: install
	$(BIN)/python -m benchmarks.gateway $(FLAGS)

soak: install
	$(BIN)/pytest tests/soak/test_limits.py tests/soak/test_soak.py --timeout 3600 -s

# Needs initdb, postgres and weed on the PATH.
soak-jobs: install
	$(BIN)/pytest tests/soak/test_stored_jobs.py tests/soak/test_flood.py --timeout 3600 -s $(FLAGS)

bench: install
	$(BIN)/python -m benchmarks.speed $(FLAGS)

docs: install
	$(BIN)/python scripts/reference.py
