PYTHON ?= python3
GPU ?= cuda
BIN := .venv/bin

.PHONY: demo test lint bench gpu-check

demo: .venv/with-onnxruntime
	@$(BIN)/python examples/demo.py $(if $(MODEL),"$$MODEL")

test: .venv/with-test
	$(BIN)/pytest -q --numprocesses auto

lint: .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/with-benchmarks
	$(BIN)/python benchmarks/speed.py $(ARGS)

# It installs nothing, so that it needs no network. docs/gpus.md lists what PYTHON must have.
gpu-check: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check:
	$(PYTHON) -c 'import tilewright.runtime.devices as d; print(d.driver_for(d.device("$(GPU)")).name)'
	TILEWRIGHT_TEST_REQUIRE=$(GPU) $(PYTHON) -m pytest -q --numprocesses auto --maxprocesses 12 \
		tests/gpu tests/importers/test_onnx_standard.py::test_the_cases_on_a_gpu; tests=$$?; \
		$(PYTHON) benchmarks/gpu.py --target $(GPU) $(ARGS) && exit $$tests

.venv/with-%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
