PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-fast

demo: .venv/demo.installed
	$(BIN)/python examples/demo.py

test: .venv/dev.installed chromium
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2

test-fast: .venv/dev.installed
	$(BIN)/pytest -n 2 -m "not (slow or browser or ray)"

.PHONY: mlserver
mlserver: .venv/demo.installed
	$(BIN)/python benchmarks/services/mlserver_audit.py

.PHONY: frameworks
frameworks: .venv/demo.installed
	$(BIN)/python benchmarks/services/frameworks_audit.py

.PHONY: chat
chat: .venv/hf.installed .venv/demo.installed
	$(BIN)/python benchmarks/services/chat_audit.py

# The report is tested in a browser.
.PHONY: chromium
chromium:
	@command -v chromium >/dev/null || { \
	  $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq chromium || \
	  { echo "Install Chromium, so that the command chromium is on the PATH."; exit 1; }; }

SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.venv/%.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
