PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# cython-lint and auditwheel call other programs of the environment by name.
export PATH := $(BIN):$(PATH)
KERNELS := $(wildcard fastml/_ext/*.pyx fastml/_ext/*.pxd)
BUILD_INPUTS := pyproject.toml setup.py fastml/_ext/simd.h $(KERNELS)
# Test processes run side by side, so idle threads must sleep, not spin.
# glibc fills fresh memory with NaN, so that a kernel that reads it before writing it fails.
PYTEST := OMP_WAIT_POLICY=passive MALLOC_PERTURB_=256 $(BIN)/python -m pytest -q -n auto
BENCH := $(BIN)/python -m pytest -q benchmarks/test_cases.py --benchmark-enable \
	--benchmark-warmup=on --benchmark-warmup-iterations=1 --benchmark-min-rounds=3 \
	--benchmark-columns=median,iqr,rounds --benchmark-quiet
SLOWDOWN ?= 20%

.PHONY: demo test lint docs wheel test-wheel test-sanitize clean
.PHONY: bench bench-save bench-compare bench-sweep

demo: $(VENV)/.host
	$(BIN)/python examples/quickstart.py

test: lint docs test-wheel
	$(PYTEST)
	for variant in $$($(BIN)/python -c 'from fastml._ext import available_variants as v; print(*v[1:])'); do \
		echo "Kernel variant: $$variant"; FASTML_VARIANT=$$variant $(PYTEST) -m kernel tests || exit; \
	done

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/cython-lint $(KERNELS)
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/sphinx-build -q -W docs build/docs

# The wheel is built from the sdist, which proves that the sdist is complete.
wheel: $(VENV)/.dev
	rm -rf dist wheelhouse
	$(BIN)/python -m build -q
	$(BIN)/auditwheel repair -w wheelhouse dist/*.whl

test-wheel: wheel
	PYTHON='$(PYTHON)' .ci/check-wheel wheelhouse/*.whl

test-sanitize: $(VENV)/.dev
	rm -rf build/sanitize && mkdir -p build/sanitize
	git ls-files -co --exclude-standard | tar -c -T - | tar -x -C build/sanitize
	cd build/sanitize && FASTML_BUILD_SANITIZE=1 FASTML_BUILD_VARIANTS=host \
		$(BIN)/python setup.py -q build_ext --inplace
	cd build/sanitize && ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		$(PYTEST) -W error::pytest.PytestUnraisableExceptionWarning -m 'not rlimit' tests

# K picks cases by name, as in `make bench K=kmeans`.
bench: $(VENV)/.dev
	$(BENCH) -k '$(K)'

bench-save: $(VENV)/.dev
	$(BENCH) -k '$(K)' --without-peers --benchmark-autosave

# Against the last saved run or, with BASE=<commit>, against that commit's code.
bench-compare: $(VENV)/.dev
ifdef BASE
	rm -rf build/base && mkdir -p build/base && git archive '$(BASE)' | tar -x -C build/base
	rm -rf build/base/benchmarks && cp -R benchmarks conftest.py build/base
	cd build/base && FASTML_BUILD_VARIANTS=host $(BIN)/python setup.py -q build_ext --inplace
	cd build/base && $(BENCH) -k '$(K)' --without-peers --benchmark-autosave \
		--benchmark-storage='$(CURDIR)/.benchmarks'
endif
	$(BENCH) -k '$(K)' --without-peers --benchmark-compare --benchmark-compare-fail=median:$(SLOWDOWN)

bench-sweep: $(VENV)/.dev
	$(BIN)/python -m benchmarks.sweep $(K)

clean:
	rm -rf build dist wheelhouse fastml/_ext/*/ fastml/_ext/*.so $(VENV)/.host $(VENV)/.dev

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.host: $(BUILD_INPUTS) | $(BIN)/python
	FASTML_BUILD_VARIANTS=host $(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.dev: $(BUILD_INPUTS) | $(BIN)/python
	FASTML_BUILD_VARIANTS=shipped,wide $(BIN)/python -m pip install -q -e '.[dev]'
	touch $@ $(VENV)/.host
