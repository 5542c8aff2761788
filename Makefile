PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# The release that the tests are held to. The package itself takes torch 2.11 or later.
TORCH ?= torch==2.13.0

.PHONY: demo test test-long lint stubs

demo: $(VENV)/.installed
	$(BIN)/mixwell demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile

test-long: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile --long

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Stubs refuse a protobuf runtime older than their generator, so the generator is old, and lives apart.
stubs: .venv-protoc/.installed
	.venv-protoc/bin/python -m grpc_tools.protoc -Iproto --python_out=client --pyi_out=client proto/mixwell/v1/*.proto

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q '$(TORCH)' -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

.venv-protoc/.installed:
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install -q grpcio-tools==1.66.2
	touch $@
