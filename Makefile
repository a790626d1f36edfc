PYTHON ?= python3
BIN := .venv/bin

.PHONY: help setup setup-vllm demo check test test-gpu test-vllm lint format docs bench reproduce pins
.DEFAULT_GOAL := help

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  %-11s %s\n", $$1, $$2}' Makefile

setup: .venv/installed .env ## Make .venv, with the pinned versions

.venv/installed: pyproject.toml constraints.txt benchmarks/peers.txt
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info[:2] <= (3, 13) or sys.exit("Craftline needs Python 3.11 to 3.13. Try: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable '.[dev,envpool]'
	$(BIN)/python -m pip install --no-deps --upgrade --target .venv/peers --requirement benchmarks/peers.txt
	@$(BIN)/python -m compileall -qq -j0 .venv/lib || true # on every core, unlike pip; some packages ship bad examples
	@touch $@

# `dagster dev` reads .env. With this, it shares its history with `craftline run`.
.env: | .venv/installed
	@$(BIN)/python -m pipeline.orchestration.dagster_instance > $@.tmp && mv $@.tmp $@

demo: setup ## Run the whole study at laptop size
	$(BIN)/craftline run demo

QUICK := tests/assets/experiment tests/assets/main tests/assets/planner/test_plan.py tests/assets/planner/test_selection.py \
	tests/assets/test_registry.py tests/ops/evaluation/test_power.py tests/ops/evaluation/test_statistics.py \
	tests/ops/report/test_entries.py tests/ops/report/test_verdict.py tests/ops/studies/clip/test_summary.py \
	tests/ops/studies/preferences/test_gap.py tests/ops/algorithms/offline/test_awr.py \
	tests/ops/algorithms/offline/test_sparse_rows.py tests/pipeline/executors/test_sbatch.py \
	tests/reliability/test_files.py tests/reliability/test_identity.py tests/resources/store tests/test_docs.py

check: lint ## Lint, and run the quick tests, which compile nothing
	ALL= CI= $(BIN)/pytest --quiet --compile-nothing $(QUICK)

# A process of one thread for each of two cores, and a third for the cluster's tests, which mostly wait.
# With few arenas, a process reuses more of the memory that earlier tests freed.
test: setup ## Run the tests. ALL=1 or CI=true adds the slow ones, and ARGS goes to pytest
	@$(BIN)/python -m compileall -q pipeline assets ops resources
	OMP_NUM_THREADS=1 MALLOC_ARENA_MAX=2 $(BIN)/pytest --numprocesses $(if $(CRAFTLINE_TEST_SERVICES),3,2) --dist loadgroup --no-loadscope-reorder --durations 20 $(ARGS)

# No set-up, so that it downloads nothing. Run `make setup` first, or give BIN.
test-gpu: ## Train, label and evaluate on the GPU, against the CPU's results and a baseline's speed
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.gpu

setup-vllm: .venv-vllm/installed ## Make .venv-vllm, with Craftline and vLLM. It takes about 12 GB

# vLLM pins torch, transformers and more, so the versions in constraints.txt can't hold beside it.
.venv-vllm/installed: pyproject.toml constraints-vllm.txt
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/python -m pip install --constraint constraints-vllm.txt --editable '.[vllm,vision]' pytest
	@touch $@

test-vllm: setup-vllm ## Check both vLLM back ends against transformers and in a whole run, on the real vLLM
	.venv-vllm/bin/python -m pytest --confcutdir tests/vllm_contract tests/vllm_contract

lint: setup ## Run ruff, mypy and import-linter, and check the manual's links, as CI does
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict

format: setup ## Format the code
	$(BIN)/ruff check --fix --select I
	$(BIN)/ruff format

docs: setup ## Regenerate the settings reference, and build the manual in site/
	$(BIN)/python -m pipeline.commands.settings_reference > docs/reference/settings.md
	$(BIN)/mkdocs build --strict

bench: setup ## Time each benchmark beside its baseline. ARGS takes their names, --json and --quick
	@$(BIN)/python -m benchmarks.speed $(ARGS)

reproduce: setup ## Measure the docs' other figures
	$(BIN)/python -m benchmarks.reproduce
	KILLS=30 ALL=1 $(BIN)/pytest tests/reliability/test_crashes.py -k killed
	LONG=1 ALL=1 $(BIN)/pytest -m long

pins: ## Rewrite constraints.txt from .venv, and constraints-vllm.txt from .venv-vllm
	for venv in $(wildcard .venv .venv-vllm); do file=constraints$${venv#.venv}.txt; \
		{ head -n 1 $$file; $$venv/bin/python -m pip freeze --exclude-editable | sed 's/+.*//'; } > constraints.tmp; \
		mv constraints.tmp $$file; \
	done
