PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# The tests start many processes, each of which would otherwise compile what it imports.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-quick test-all lint

demo: $(VENV)/installed
	$(BIN)/safelight demo

test: $(VENV)/installed-dev
	$(PYTEST) -m "not thorough"

test-quick: $(VENV)/installed-dev
	$(PYTEST) -m "not slow and not thorough"

test-all: $(VENV)/installed-dev
	$(PIP) --no-compile --editable ".[ray]"
	$(PYTEST)

# mypy knows a package by its folder's name, so it sees the checkout through a link.
lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p $(VENV)/typing && ln -sfn "$(CURDIR)" $(VENV)/typing/safelight
	cd $(VENV)/typing && ../bin/mypy --config-file "$(CURDIR)/pyproject.toml" \
		$(addprefix -p safelight.,api cli configs data demo flows models store tasks trainer web)

# Not bin/python, which a failed attempt leaves behind: `venv` writes this file last.
$(BIN)/activate:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Safelight needs Python 3.11 or later: make PYTHON=python3.11")'
	@rm -f $(BIN)/python $(BIN)/python3
	$(PYTHON) -m venv $(VENV)

# An environment that uv has made may have none.
$(BIN)/pip: | $(BIN)/activate
	@$(BIN)/python -m ensurepip --default-pip >/dev/null

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into $(VENV); torch is a large download."
	$(PIP) --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(PIP) --no-compile --editable ".[dev]"
	# Apart from the rest: a torchvision that does not fit its torch would break transformers for every test.
	$(PIP) --no-compile --no-deps --upgrade --target $(VENV)/tagger timm torchvision
	touch $@
