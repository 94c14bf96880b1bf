# Every target does its own set-up, and rebuilds after a change to Rust code or dependencies.
SHELL := bash
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/rust-bin:$(PATH)
# As in the build hook: the extension needs no interpreter to build, and links to none.
export PYO3_NO_PYTHON := 1
export PYO3_BUILD_EXTENSION_MODULE := 1

ARGS ?=
WORKERS ?= 3
BIOME := cd broker/memtrade_broker/console && npx --yes @biomejs/biome@2.6.11

.PHONY: help demo test test-kernel test-tiers test-install test-console test-terraform test-cloud
.PHONY: test-applications test-faults test-pool test-large test-monitoring test-packages deb install-c lint format bench setup constraints clean
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-17s %s\n", $$1, $$2 }' Makefile

demo: ## Run the whole story on this machine; ARGS go to `memtrade demo`
	@infra/setup.sh install all
	memtrade demo $(ARGS)

test: setup ## Run the Rust and Python tests; ARGS go to pytest
	@infra/setup.sh test-servers
	cargo test --locked --workspace --quiet
	@# Tests start hundreds of processes, which may not be allowed to keep what they compile.
	python -m compileall -q */memtrade*
	pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)

test-kernel: setup ## Run the tests that need a real kernel, in QEMU; ARGS go to pytest
	@infra/setup.sh test-servers
	@# Compiling is slow under emulation, and the guest forgets what it has compiled.
	python -m compileall -q */memtrade*
	pytest tests/kernel $(ARGS)

test-tiers: setup ## Run the tests of RDMA, CXL devices and NUMA tiering, in QEMU; ARGS go to pytest
	python -m compileall -q */memtrade*
	pytest tests/tiers $(ARGS)

test-faults: setup ## Check the four promises under faults; ARGS like "--seed 7 --minutes 30"
	@infra/setup.sh test-servers
	python -m compileall -q */memtrade*
	PATH="$$PATH:$(CURDIR)/.tools/bin" tests/faults/isolated.sh python -m tests.faults $(or $(ARGS),--seed 1)
	$(if $(ARGS),,tests/faults/isolated.sh pytest tests/faults)

test-pool: setup ## Check with Porcupine that replicated pools are linearizable; ARGS like "--seeds 7-20"
	@infra/setup.sh test-servers
	tests/pool/build.sh
	python -m compileall -q */memtrade*
	PATH="$$PATH:$(CURDIR)/.tools/bin" tests/faults/isolated.sh pytest tests/pool --capture no $(ARGS)

test-applications: setup ## Run Celery, Sidekiq and others on a gateway that is killed; ARGS go to pytest
	tests/applications/install.sh
	pytest tests/applications $(ARGS)

test-monitoring: setup ## Read traces from real Prometheus, sysstat and procps, and from moto; ARGS go to pytest
	tests/monitoring/install.sh
	pytest tests/monitoring $(ARGS)

test-large: setup ## Take a 2 GiB region through upgrades and a partition; needs 5 GiB of memory
	pytest tests/large --capture no $(ARGS)

test-install: setup ## Check that a wheel and a git URL each install and run the demo
	infra/test-install.sh

test-console: setup ## Drive the web console in Chromium; ARGS go to pytest
	pytest tests/console $(ARGS)

test-terraform: ## Check the Terraform modules: fmt, validate and test
	infra/terraform/check.sh

test-cloud: ## Apply and destroy the Terraform example against moto on loopback
	infra/terraform/apply-to-moto.sh

test-packages: deb ## Install, upgrade and purge the packages under systemd, in QEMU
	pytest tests/packages $(ARGS)

deb: setup ## Build the Debian packages into dist/
	infra/deb/build.sh

install-c: ## Build the C library, and install it under PREFIX (/usr/local)
	cargo build --release --locked --package memtrade-c
	consumer-sdk/crates/c/install.sh

lint: setup ## Check formatting, types, imports and lints
	ruff format --check
	ruff check
	mypy
	lint-imports
	$(BIOME) ci --error-on-warnings
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings

format: setup ## Format the Python, JavaScript and Rust code
	ruff check --fix-only
	ruff format
	$(BIOME) check --write
	cargo fmt --all

bench: setup ## Measure against Redis; ARGS go to `python -m benchmarks`
	@infra/setup.sh bench-redis
	PATH="$(CURDIR)/.tools/bin:$$PATH" python -m benchmarks $(ARGS)

setup: ## Build, and install into .venv with the development tools
	@infra/setup.sh install dev

constraints: setup ## Pin the Python packages that are now in .venv
	pip freeze --exclude-editable > constraints.txt

clean: ## Remove everything that was built or fetched
	rm -rf .venv .tools target dist consumer-sdk/memtrade/_core.abi3.so
