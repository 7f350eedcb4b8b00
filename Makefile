# Each target sets up what it needs, in a virtual environment inside the checkout.

PYTHON ?= python3
ARGS ?=
PIP = -m pip install --quiet --disable-pip-version-check
DEV = .venv/bin
DYNAMO = 1.6.1

# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run course test lint soak bench test-real test-hosts test-peer test-release test-mutants test-matrix vendor clean

run: .venv/.run  ## serve the n-gram engine; ARGS="--port 9000" adds flags
	@exec $(DEV)/python -m fdcomm serve $(ARGS)

course: .venv/.run  ## write my_minifd.py, your copy of the course's starter
	@$(DEV)/python docs/course/start.py

test: .venv/.dev
	$(DEV)/python -m pytest -q -n 4 --dist worksteal $(ARGS)

lint: .venv/.dev
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy --strict fdcomm

soak: .venv/.dev  ## the fault table with the real time limits, then long runs
	$(DEV)/python -m tests.soak $(ARGS)

bench: .venv-bench/.dynamo  ## beside the peers, or a commit with ARGS="--against COMMIT"; PEER=folder adds FastDeploy
	.venv-bench/bin/python -m tests.bench $(if $(PEER),--peer $(PEER)) $(ARGS)

test-real: .venv-real/.ready  ## a Hugging Face model, lm-eval, guidellm, LangChain and agent SDKs
	.venv-real/bin/python -m pytest -q -o addopts= --timeout 900 tests/real $(ARGS)

test-hosts: .venv/.dev  ## Linux, as root, with nginx, nft, ip, systemd and uWSGI
	$(DEV)/python -m pytest -q -o addopts= tests/hosts $(ARGS)

test-peer: .venv-peer/.ready  ## PEER=folder with fastdeploy_peer.py and FastDeploy's files
	$(if $(PEER),,$(error give the peer's folder: make test-peer PEER=...))
	FDCOMM_PEER=$(abspath $(PEER)) .venv-peer/bin/python -m pytest -q -o addopts= tests/peer $(ARGS)

test-release: .venv/.dev  ## the last release, from git, as today's peer
	$(DEV)/python -m pytest -q -n 2 -o addopts= tests/release $(ARGS)

test-mutants: .venv/.dev  ## the course's grader, on small changes to the solution
	$(DEV)/python -m pytest -q -o addopts= tests/course/mutants $(ARGS)

test-matrix:  ## Python 3.8 with pyzmq 18.1, the newest Python, and a free-threaded one
	$(PYTHON) -m tests.matrix $(ARGS)

vendor:  ## make vendor DEST=acme/_vendor/fdcomm [PARTS=transport]
	$(if $(DEST),,$(error say where: make vendor DEST=...))
	$(PYTHON) docs/vendor.py "$(DEST)" $(PARTS)

clean:
	rm -rf .venv .venv-* .*_cache build dist *.egg-info

.venv/.run: setup.cfg
	$(PYTHON) -m venv .venv
	$(DEV)/python $(PIP) -e .
	@touch $@

.venv/.dev: .venv/.run
	$(DEV)/python $(PIP) -e '.[dev]'
	@touch $@

# Its front end needs few of its dependencies. Where it won't install, its rows say so.
.venv-bench/.dynamo: .venv-bench/.ready
	-.venv-bench/bin/python $(PIP) ai-dynamo-runtime==$(DYNAMO) msgspec packaging pyyaml && \
		.venv-bench/bin/python $(PIP) --no-deps ai-dynamo==$(DYNAMO)
	@touch $@

.venv-%/.ready: tests/%/requirements.txt setup.cfg
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python $(PIP) -e . -r $<
	@touch $@
