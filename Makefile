# make train ARGS="--data book.txt" PROCESSES=2
PYTHON ?= python3
PROCESSES ?= 1
ARGS ?=
BIN := .venv/bin
# What an empty .venv gets, with or without a GPU. For another: make TESTED_TORCH=2.11.0
TESTED_TORCH := 2.13.0

.PHONY: train test check-device tensorboard

train: .venv/base
	$(BIN)/accelerate launch --config_file accelerate_config.yaml --num_processes $(PROCESSES) train.py $(ARGS)

test: .venv/base
	$(BIN)/pytest -q tests/test_smoke.py

# Before you pay for a GPU: a few updates on a simulated one.
check-device: .venv/base
	$(BIN)/python -m trueloop check-device train.py $(ARGS)

tensorboard: .venv/base
	$(BIN)/tensorboard --logdir runs

# Plain `pip install torch` brings gigabytes of CUDA. Without a GPU, look for a CPU build first.
.venv/base: requirements.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	nvidia-smi -L 2>/dev/null | grep -q GPU || $(BIN)/pip show -q torch 2>/dev/null \
		|| $(BIN)/pip install -q "torch==$(TESTED_TORCH)+cpu" 2>/dev/null \
		|| $(BIN)/pip install -q "torch==$(TESTED_TORCH)" --index-url https://download.pytorch.org/whl/cpu \
		|| echo "Found no CPU build of torch; taking the default one."
	$(BIN)/pip show -q torch 2>/dev/null || $(BIN)/pip install -q "torch==$(TESTED_TORCH)"
	$(BIN)/pip install -q -r requirements.txt pytest pytest-timeout hypothesis
	touch $@

# Targets for work on trueloop itself.
-include development.mk
