PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILT_FROM := pyproject.toml $(wildcard egress_proxy/connection/io/compiled/*.[ch])

# The C part is optional, so a build that fails says nothing. It must not leave the last one in place.
INSTALL = rm -f egress_proxy/connection/io/compiled/_core.$$($(BIN)/python -c 'import sys; print(sys.implementation.cache_tag)')*.so \
	&& $(BIN)/pip install --quiet --editable

.PHONY: demo programs try-programs test test-pure test-compiled test-cluster lint test-oldest compare profile footprint rules keys scrape fairness distance scale soak loadtest clean

demo: $(VENV)/.installed
	$(BIN)/egress-proxy demo

# Fetches the real programs that the tests drive, or says why it cannot.
programs: $(VENV)/.dev
	$(BIN)/python -m tests.support.fetch

# The tests go on without those that cannot be fetched, and name them at the end.
try-programs: $(VENV)/.dev
	@$(BIN)/python -m tests.support.fetch --keep-going

# The tests wait about as long as they work, so it takes five processes to fill two cores.
JOBS ?= 5
PYTEST = $(BIN)/pytest -n $(JOBS) --dist loadfile
# With it, each process would compile the tests and the product anew.
unexport PYTHONDONTWRITEBYTECODE

test: try-programs
	$(PYTEST) --ignore tests/cluster

# The tests of the data path again, without its compiled part. CI runs them on the oldest Python, so the
# model's come along. The scenarios left out are about what surrounds the data path.
AROUND := address_guard alias_files api_server ca_folder check check_false_alarms dns_faults leaf_renewal \
	moved_remote policy private_parts remote_ca routing showing_settings suggest workers
test-pure: try-programs
	EGRESS_PROXY_PURE_PYTHON=1 $(PYTEST) tests/connection tests/model tests/scenarios tests/services \
		$(AROUND:%=--ignore tests/scenarios/test_%.py) -k 'not left_in_the_caches'

# Only what the compiled part does, for a Python on which `test-pure` has covered the rest.
test-compiled: try-programs
	$(PYTEST) tests/connection/io tests/connection/relay \
		$(patsubst %,tests/scenarios/test_%.py,endings_and_back_pressure private_parts tls_records)

# Installs the chart in the throwaway cluster that KUBECONFIG names.
TESTS ?= tests/cluster
test-cluster: try-programs
	$(if $(EGRESS_TEST_IMAGE),,$(error set EGRESS_TEST_IMAGE to a REPOSITORY:TAG that the cluster can run))
	$(BIN)/pytest --durations 30 $(TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The same tests, with every dependency at its lower bound.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",.*/\1==\2/p' pyproject.toml > .venv-oldest/bounds.txt
	PIP_CONSTRAINT=.venv-oldest/bounds.txt $(MAKE) test VENV=.venv-oldest

# For these, LOAD holds more options; LOAD=--help lists them.
compare profile footprint rules keys scrape fairness: $(VENV)/.installed
	$(BIN)/python -m loadtest.$@ $(LOAD)

distance: $(VENV)/.load
	$(BIN)/python -m loadtest.$@ $(LOAD)

# These two borrow the tests' API server.
scale soak: try-programs
	$(BIN)/python -m loadtest.$@ $(LOAD)

loadtest: $(VENV)/.load
	$(BIN)/python -m loadtest.local $(LOAD)

clean:
	rm -rf .venv .venv-* build dist *.egg-info egress_proxy/connection/io/compiled/*.so

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILT_FROM) | $(BIN)/pip
	$(INSTALL) .
	touch $@

$(VENV)/.dev: $(BUILT_FROM) | $(BIN)/pip
	$(INSTALL) '.[dev]'
	touch $@ $(VENV)/.installed

$(VENV)/.load: $(BUILT_FROM) | $(BIN)/pip
	$(INSTALL) '.[load]'
	touch $@ $(VENV)/.installed
