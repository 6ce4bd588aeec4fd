BIN := .venv/bin
# mypy finds the package `sdtriton` through a link to this folder.
MYPY_ROOT := .venv/mypy

.PHONY: install demo test lint bench docs

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@sh scripts/make-venv.sh .venv $(PYTHON)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[server,dev]'
	@touch $@

demo: install
	$(BIN)/ops demo

test: lint
	$(BIN)/pytest --numprocesses 3 --dist loadgroup

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@mkdir -p $(MYPY_ROOT) && ln -sfn ../.. $(MYPY_ROOT)/sdtriton
	cd $(MYPY_ROOT) && ../bin/mypy --config-file sdtriton/pyproject.toml \
		$(foreach package,client runtime export ops benchmarks scripts,-p sdtriton.$(package))

bench: install
	$(BIN)/python -m benchmarks.run

docs: install
	$(BIN)/python scripts/reference.py
