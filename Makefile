PYTHON_VERSION := $(shell cat .python-version)
CHECK_VERSION := -c 'import sys; sys.exit(not sys.version.startswith("$(PYTHON_VERSION)."))'
PYTHON ?= $(shell \
	for candidate in python3 python$(PYTHON_VERSION) $$(uv python find $(PYTHON_VERSION) 2>/dev/null); do \
		$$candidate $(CHECK_VERSION) 2>/dev/null && echo $$candidate && break; \
	done)
BIN := .venv/bin
DATA ?= $(or $(PROSTATE_MIL_TEST_DATA),../shared/data)

.PHONY: install demo test lint bench builtin-model

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt .python-version
	@$(BIN)/python $(CHECK_VERSION) 2>/dev/null || { \
		$(or $(PYTHON),false) $(CHECK_VERSION) || { \
			echo "Python $(PYTHON_VERSION) was not found. Install it, for example with" \
				"'uv python install $(PYTHON_VERSION)', or run 'make PYTHON=/path/to/python$(PYTHON_VERSION)'." >&2; \
			exit 1; }; \
		$(or $(PYTHON),false) -m venv --clear .venv; }
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/prostate-mil demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks $(DATA)

# The shipped splits.csv keeps only the ID columns, which `seen_in_training` needs.
builtin-model: COHORT := $(DATA)/prostatex-cohort
builtin-model: TARGET := src/prostate_mil/model_store/builtin_model
builtin-model: install
	$(BIN)/prostate-mil prepare $(COHORT)/images --lesion-masks $(COHORT)/lesions -o build/cohort
	$(BIN)/prostate-mil train build/cohort --labels $(COHORT)/labels.csv --config $(TARGET)/train.yaml -o build/model
	cp build/model/*.safetensors build/model/model.json build/model/model-card.md $(TARGET)
	cut -d, -f1-4 build/model/splits.csv > $(TARGET)/splits.csv
