# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch<2.15
TOOLS ?= memcheck racecheck initcheck

export PATH := $(abspath $(VENV))/bin:$(PATH)
PIP := $(VENV)/bin/python -m pip install --quiet
PYTEST := $(VENV)/bin/pytest -q
NATIVE := $(shell find csrc -type f)
KERNEL_TESTS := $(patsubst %,tests/test_%.py,every_kernel random_calls known_answers errors out)
KERNEL_TESTS += $(patsubst %,tests/test_fused_sum.py::test_%,many_short_rows_in_place long_rows few_terms_in_place)
SANITIZERS := -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all -fno-wrapv

.PHONY: demo test bench lint test-install test-cmake sanitize-cpu sanitize-cuda

demo: $(VENV)/built
	$(VENV)/bin/python -m torch_naryeltwise

test: $(VENV)/built $(VENV)/test-group
	$(PYTEST)

bench: $(VENV)/built $(VENV)/bench-group
	$(VENV)/bin/python -m bench

lint: $(VENV)/lint-group
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	@$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE) examples/libtorch/*.cpp
	$(VENV)/bin/mypy

# Replaces the environment's build with one from the sdist, and runs the demo outside the sources.
test-install: $(VENV)/created
	$(PIP) build
	rm -rf $(VENV)/built build/sdist
	$(VENV)/bin/python -m build --sdist --no-isolation --outdir build/sdist
	$(PIP) build/sdist/*.tar.gz
	cd / && $(abspath $(VENV))/bin/python -m torch_naryeltwise

test-cmake: $(VENV)/created
	cmake -S . -B $(VENV)/cmake -G Ninja -DCMAKE_PREFIX_PATH="$$($(VENV)/bin/python -c \
		'import torch; print(torch.utils.cmake_prefix_path)')"
	cmake --build $(VENV)/cmake
	ctest --test-dir $(VENV)/cmake --output-on-failure

# Optimised, each instrumented CPU unit compiles for over 15 minutes. ASan's exception hooks need
# libstdc++ loaded from the start. Python itself leaks.
sanitize-cpu: $(VENV)/test-group
	CUDA_HOME=none CXXFLAGS="-O0 $(SANITIZERS)" LDFLAGS="$(SANITIZERS)" \
		$(VENV)/bin/python setup.py --quiet \
		build --build-base $(VENV)/sanitized --build-lib $(VENV)/sanitized/lib
	for level in default avx2 avx512; do \
		ATEN_CPU_CAPABILITY=$$level CUDA_VISIBLE_DEVICES= ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) libstdc++.so.6" \
		$(PYTEST) --capture=sys -o pythonpath=$(VENV)/sanitized/lib $(KERNEL_TESTS) || exit; \
	done

# The caching allocator would hide a stray access inside its blocks.
sanitize-cuda: $(VENV)/built $(VENV)/test-group
	for tool in $(TOOLS); do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
		$(PYTEST) tests/test_every_kernel.py::test_case -k cuda || exit; \
	done

$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	$(PIP) "pip>=25.1" "setuptools>=77" ninja numpy "$(TORCH)"
	touch $@

$(VENV)/%-group: $(VENV)/created pyproject.toml
	$(PIP) --group $* "$(TORCH)"
	touch $@

$(VENV)/built: $(VENV)/created setup.py pyproject.toml $(NATIVE)
	@echo "Compiling the extension; this takes a few minutes."
	$(PIP) --no-build-isolation --editable .
	touch $@
