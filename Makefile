PYTHON ?= python3
BIN := .venv/bin
INSTALL ?= $(BIN)/python -m pip install --quiet --no-compile
# CUDA's libraries take several GB, so they are installed only where there is an NVIDIA driver.
EXTRAS ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo '[gpu]')
# pip is told to compile nothing, so Python must save the bytecode of what it imports. Or each process would compile it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick lint reference bench java programs sparks

demo: .venv/installed
	$(BIN)/ctrmill demo

# tests/conftest.py makes the groups and puts them in order.
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder

test: .venv/installed-dev java programs sparks
	$(PYTEST)

# What needs no Spark and no second process.
test-quick: .venv/installed-dev
	$(PYTEST) -m "not slow"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/installed
	$(BIN)/python scripts/reference.py

# A few hours on 2 cores, and 45 GB of disk. Run nothing beside it. It rewrites docs/performance.md.
bench: .venv/installed-dev java fbgemm rectools
	@sh scripts/need-programs.sh wrk
	$(INSTALL) -r requirements-bench.txt
	$(BIN)/python -m benchmarks

java:
	@sh scripts/need-java.sh

# A real Redis for the server's tests, which start their own on loopback; and curl, for the tutorial.
programs:
	@sh scripts/need-programs.sh redis-server curl

# The older Sparks that the tests compare with the newest. Each takes about 450 MB.
sparks: out/sparks/3.5/installed out/sparks/4.0/installed

out/sparks/%/installed: | .venv/installed
	$(INSTALL) --upgrade --target $(@D) 'pyspark==$*.*'
	touch $@

.venv/installed: requirements.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) -r requirements.txt -e '.$(EXTRAS)'
	touch $@

.venv/installed-dev: requirements-dev.txt .venv/installed
	$(INSTALL) -r requirements-dev.txt
	touch $@

# The trainer's peer in the benchmarks, in an environment of its own.
.PHONY: fbgemm
fbgemm: out/fbgemm/installed

out/fbgemm/installed:
	$(PYTHON) -m venv out/fbgemm
	out/fbgemm/bin/python -m pip install --quiet --no-compile torch==2.13.0 numpy
	out/fbgemm/bin/python -m pip install --quiet --no-deps 'fbgemm-gpu-cpu==1.8.*'
	touch $@

# Real OneFlow reads our criteo-wdl parts. Its environment takes 2.6 GB and Python 3.10, so `make test` leaves it out.
ONEFLOW_PYTHON ?= python3.10

.PHONY: oneflow
oneflow: .venv/installed out/oneflow/env/installed
	rm -rf out/oneflow/data
	$(BIN)/ctrmill synth --rows 100000 --out out/oneflow/data/logs.tsv
	for format in ofrecord text; do \
		$(BIN)/ctrmill prepare out/oneflow/data/logs.tsv --recipe criteo-wdl --parts 12 \
			--format $$format --out out/oneflow/data/$$format || exit; \
	done
	out/oneflow/env/bin/python scripts/check_oneflow.py out/oneflow/data/ofrecord out/oneflow/data/text

out/oneflow/env/installed:
	$(ONEFLOW_PYTHON) -m venv out/oneflow/env
	out/oneflow/env/bin/python -m pip install --quiet --no-compile oneflow==0.9.0 'numpy<1.24' 'protobuf<3.21' \
		setuptools nvidia-cudnn-cu11==8.5.0.96 nvidia-cublas-cu11==11.10.3.66
	touch $@

# SASRec's peer in the benchmarks. It needs NumPy 1.
.PHONY: rectools
rectools: out/rectools/installed

out/rectools/installed:
	$(PYTHON) -m venv out/rectools
	out/rectools/bin/python -m pip install --quiet --no-compile torch==2.13.0 'rectools[torch]==0.19.*' 'numpy<2'
	touch $@
