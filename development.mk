# The benchmarks read public files from DATA; benchmarks/ready_tasks.py says where they come from.
DATA ?= data
TEXT := $(DATA)/tinyshakespeare.txt
NANOGPT ?=
PEER := $(if $(NANOGPT),--nanogpt $(NANOGPT))
# The oldest versions that requirements.txt allows. With PyPI's torch it takes several GB; delete it when you are done.
FLOORS ?= $(HOME)/.cache/trueloop-floors
# For test-all: which of them, as pytest's arguments.
TESTS ?=
# For test-gpu and bench-gpu. With another Python, such as one that came with the machine, nothing is installed.
GPU_PYTHON ?= $(BIN)/python
GPU_SETUP := $(if $(filter $(BIN)/python,$(GPU_PYTHON)),.venv/development)
OFFLINE := HF_HUB_OFFLINE=1 PYTHONPATH=$(CURDIR):$$PYTHONPATH

# Installed, so that a copy of train.py alone runs from any folder.
train test test-all soak: .venv/trueloop

.PHONY: shipped test-all test-gpu lint soak check-all bench bench-recipe bench-sharding bench-gpu bench-strategies bench-tasks
.PHONY: test-floors bench-finetune bench-grad-cache bench-token-budget

test-all: .venv/development
	$(BIN)/pytest -q -n 3 --dist loadfile --no-loadscope-reorder $(TESTS)

test-gpu: test-gpu-eager test-gpu-graphs test-gpu-ranks test-gpu-compile

# DRY=1 puts the simulated device in the card's place, which tries the tests themselves.
test-gpu-%: $(GPU_SETUP)
	$(OFFLINE) DRY=$(DRY) $(GPU_PYTHON) -m pytest -q -rs --session-timeout 480 tests/device/test_gpu.py -k test_$*_

test-floors:
	$(PYTHON) -m venv $(FLOORS)
	$(FLOORS)/bin/pip install -q $(shell sed 's/>=/==/' requirements.txt) pytest pytest-timeout hypothesis
	$(FLOORS)/bin/pytest -q tests/test_smoke.py tests/base/test_floors.py tests/base/test_encoding.py tests/device/test_check_device.py

# After an edit to train.py, a task, a strategy or the package; see CONTRIBUTING.md.
shipped: .venv/base
	$(BIN)/python -c "from trueloop.config.code_record import write_shipped; write_shipped()"

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy .

check-all: .venv/development
	CHECK_ALL=1 $(BIN)/pytest -q tests/cli/test_check_shipped.py

soak: .venv/base
	SOAK_KILLS=100 $(BIN)/pytest -q -s --timeout 0 tests/storage/test_soak.py

bench: .venv/peers
	$(BIN)/python benchmarks/loop_cost.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/busy.py
	$(BIN)/python benchmarks/exactness.py
	$(BIN)/python benchmarks/time_to_result.py --data $(TEXT) $(PEER)

bench-recipe: .venv/base
	$(BIN)/python benchmarks/recipe.py --data $(TEXT)

bench-sharding: .venv/base
	$(BIN)/python benchmarks/sharding.py

bench-grad-cache: .venv/base
	$(BIN)/python benchmarks/grad_cache.py

bench-token-budget: .venv/base
	$(BIN)/python benchmarks/token_budget.py

bench-gpu: bench-gpu-throughput bench-gpu-race

bench-gpu-%: $(GPU_SETUP)
	$(OFFLINE) $(GPU_PYTHON) benchmarks/gpu.py $* --data $(TEXT) $(PEER)

bench-strategies: .venv/development
	$(BIN)/python benchmarks/compare_strategies.py --data $(TEXT)

bench-tasks: .venv/development
	$(BIN)/python benchmarks/ready_tasks.py --data-dir $(DATA)

bench-finetune: .venv/development
	$(BIN)/pip install -q trl
	$(BIN)/python benchmarks/finetune_peer.py --data $(DATA)/instruction-data.json

.venv/trueloop: .venv/base pyproject.toml
	$(BIN)/pip install -q --no-deps -e .
	touch $@

.venv/development: .venv/base requirements-development.txt
	$(BIN)/pip install -q -r requirements-development.txt
	touch $@

.venv/peers: .venv/development
	$(BIN)/pip install -q lightning torchdata
	touch $@
