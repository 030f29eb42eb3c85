# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
OLDEST_PYTHON ?= 3.10
OLDEST_TORCH := 2.11
BIN := $(VENV)/bin
BUILD_INPUTS := setup.cfg setup.py pyproject.toml $(wildcard csrc/*/*)

.PHONY: demo test test-models test-oldest check-architectures lint check-install check-native gpu-check bench bench-int8 bench-export bench-serve check-server clean

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

# Threads that spin while they wait would take the cores from the other workers.
test: $(VENV)/.test
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n auto --maxprocesses 4 $(ARGS)

test-models: $(VENV)/.test
	$(BIN)/python -m pytest -q -m models

# The oldest Python and torch that asp claims. uv fetches that Python if it is not installed.
test-oldest: $(VENV)/.asp
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --allow-existing --seed --python $(OLDEST_PYTHON) $(VENV)/oldest
	echo 'torch==$(OLDEST_TORCH).*' > $(VENV)/oldest/constraints.txt
	PIP_CONSTRAINT=$(abspath $(VENV))/oldest/constraints.txt $(MAKE) test VENV=$(VENV)/oldest

check-architectures: $(VENV)/.test
	$(BIN)/python tools/check_architectures.py $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

check-install: $(VENV)/.test
	$(BIN)/python tools/check_install.py $(WAYS)

check-native: $(VENV)/.test
	$(BIN)/python tools/check_native.py

# In the current environment, which needs torch, pytest and hypothesis. It installs nothing.
gpu-check:
	PYTHONPATH=. $(PYTHON) -m pytest -q --gpu -m cuda tests/backends/test_cuda.py
	PYTHONPATH=. $(PYTHON) tools/bench_gpu.py

bench: $(VENV)/.bench
	$(BIN)/python tools/bench.py $(ARGS)

bench-int8: $(VENV)/.bench $(VENV)/.int8-peers
	$(BIN)/python tools/bench.py $(or $(ARGS),int8 int8-distilbert int8-resnet int8-scaling)

# pip builds llama.cpp for this processor.
bench-export: $(VENV)/.bench $(VENV)/.int8-peers $(VENV)/.llama-cpp
	$(BIN)/python tools/bench.py export-generate export-large export-float export-request \
		export-budgets export-start export-classifier export-tagger export-reranker \
		export-embedder $(ARGS)

# sentence-transformers' int8 backends need an older transformers, and so their own environment.
bench-serve: $(VENV)/.bench $(VENV)/.serve $(VENV)/.llama-cpp
	$(PYTHON) -m venv $(VENV)/peers
	$(VENV)/peers/bin/python -m pip install --quiet 'sentence-transformers[onnx,openvino]'
	ASP_PEER_PYTHON=$(VENV)/peers/bin/python $(BIN)/python tools/bench.py \
		serve-encode serve-padding serve-embeddings serve-chats $(ARGS)

check-server: $(VENV)/.bench $(VENV)/.serve
	$(BIN)/python tools/check_server.py $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info asp/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.asp: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# An extra's requirements alone, so that the kernels are compiled once.
$(VENV)/.%: setup.cfg | $(VENV)/.asp
	$(BIN)/python -c "import configparser as c; s = c.ConfigParser(); s.read('setup.cfg'); \
		print(s['options.extras_require']['$*'])" > $@.txt
	$(BIN)/python -m pip install --quiet --requirement $@.txt
	mv $@.txt $@
