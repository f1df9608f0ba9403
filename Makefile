# uv supplies the interpreter that .python-version names. PYTHON only installs uv, if it is absent.
PYTHON ?= python3
UV ?= $(or $(shell command -v uv),.uv/bin/uv)
BIN := .venv/bin
INSTALL = $(UV) pip install --compile-bytecode --python
PRINT_SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: install run test test-fast lint bench

install: .venv/installed

run: .venv/installed
	$(BIN)/fedmaf simulate $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-fast: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow and not launch' $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed .venv-peers/installed
	$(BIN)/python -m benchmarks.rounds $(ARGS)

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv

.venv/created: .python-version | $(filter .uv/%,$(UV))
	test -d .venv || $(UV) venv --seed .venv
	@$(BIN)/python --version | grep -qF "Python $$(cat .python-version)." || { \
	    echo ".venv does not use Python $$(cat .python-version), which Ray requires." \
	        "Remove .venv and run make again." >&2; exit 1; }
	touch $@

.venv/installed: pyproject.toml .venv/created
	$(INSTALL) .venv --editable .
	touch $@

.venv/installed-dev: pyproject.toml .venv/created
	$(INSTALL) .venv --editable '.[dev]'
	touch $@ .venv/installed

# The peers see .venv's packages behind their own, so they run the same torch and timm.
# pip takes those packages as installed, and uv would not.
.venv-peers/installed: benchmarks/peers/requirements.txt | .venv/installed
	$(BIN)/python -m venv --without-pip .venv-peers
	$(BIN)/python $(PRINT_SITE_PACKAGES) > "$$(.venv-peers/bin/python $(PRINT_SITE_PACKAGES))/fedmaf.pth"
	.venv-peers/bin/python -m pip install --requirement $<
	touch $@
