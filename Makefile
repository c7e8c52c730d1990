# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch<2.15
TOOLS ?= memcheck racecheck initcheck

SHELL := bash -o pipefail
export PATH := $(abspath $(VENV))/bin:$(PATH)
PIP := $(VENV)/bin/python -m pip install --quiet --no-compile
PYTEST := $(VENV)/bin/pytest -q
NATIVE := $(shell find csrc -type f)
# A change of architectures makes the build stale too.
BUILT := $(VENV)/built-$(shell echo '$(TORCH_CUDA_ARCH_LIST) $(CUDA_HOME)' | cksum | cut -d' ' -f1)
SANITIZERS := -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all -fno-wrapv

.PHONY: demo test bench lint test-install test-cmake sanitize-cpu sanitize-cuda

demo: $(BUILT)
	$(VENV)/bin/python -m torch_naryeltwise

# Threads that spin while they wait would take the cores from the other workers. Many tests start a
# process, each of which would compile torch's sources again if bytecode were not kept.
test: $(BUILT) $(VENV)/test-group
	OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= \
		$(PYTEST) --numprocesses auto --maxprocesses 8 --dist loadgroup

bench: $(BUILT) $(VENV)/bench-group
	$(VENV)/bin/python -m bench

lint: $(VENV)/lint-group
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	@$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE) tests/native/* examples/libtorch/*.cpp
	$(VENV)/bin/mypy

# Builds a wheel from the objects that are there already, and runs the demo from it.
test-install: $(BUILT)
	rm -rf build/installed
	$(call install,--target build/installed .)
	cd build/installed && python -m torch_naryeltwise

test-cmake: $(VENV)/created
	cmake -S . -B $(VENV)/cmake -G Ninja -DCMAKE_PREFIX_PATH="$$($(VENV)/bin/python -c \
		'import torch; print(torch.utils.cmake_prefix_path)')"
	cmake --build $(VENV)/cmake
	ctest --test-dir $(VENV)/cmake --output-on-failure

# Optimised, each instrumented CPU unit compiles for over 15 minutes. ASan's exception hooks need
# libstdc++ loaded from the start. Python itself leaks.
# The loop ends with the best instruction set that this processor has.
sanitize-cpu: $(VENV)/test-group
	CUDA_HOME=none CXXFLAGS="-O0 $(SANITIZERS)" LDFLAGS="$(SANITIZERS)" \
		$(VENV)/bin/python setup.py --quiet \
		build --build-base $(VENV)/sanitized --build-lib $(VENV)/sanitized/lib
	best=$$(python -c 'import torch; print(torch.backends.cpu.get_cpu_capability().lower())'); \
	for level in default avx2 avx512; do \
		ATEN_CPU_CAPABILITY=$$level CUDA_VISIBLE_DEVICES= ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) libstdc++.so.6" \
		$(PYTEST) --capture=sys -o "pythonpath=$(VENV)/sanitized/lib tests/support" \
		-m "kernels and not huge" tests/ops || exit; \
		[[ $$best == avx* && $$best != $$level ]] || break; \
	done

# The caching allocator would hide a stray access inside its blocks.
sanitize-cuda: $(BUILT) $(VENV)/test-group
	for tool in $(TOOLS); do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
		$(PYTEST) tests/ops/test_every_kernel.py -k "test_case and cuda" || exit; \
	done

$(VENV)/created:
	@echo "Installing torch into $(VENV); this takes a minute or more."
	@$(PYTHON) -m venv $(VENV)
	@$(PIP) "pip>=25.1" "setuptools>=77" ninja numpy "$(TORCH)"
	@touch $@

$(VENV)/%-group: $(VENV)/created pyproject.toml
	$(PIP) --group $* "$(TORCH)"
	@touch $@

# Runs pip, and shows the build's progress, or all of its output if it fails. The CUDA kernels are
# built only if there is a GPU to run them, or if TORCH_CUDA_ARCH_LIST asks for them.
define install
	@$(VENV)/bin/python tools/cuda_toolkit.py \
		|| { echo "Where no GPU is visible, make sets CUDA_HOME=none."; export CUDA_HOME=none; }; \
	$(VENV)/bin/python -m pip install --verbose --no-deps $(1) 2>&1 | tee $(VENV)/build.log \
		| grep --line-buffered -o 'torch_naryeltwise: [b[].*' || { cat $(VENV)/build.log; exit 1; }
endef

$(BUILT): $(VENV)/created setup.py pyproject.toml $(wildcard tools/*.py) $(NATIVE)
	@rm -f $(VENV)/built-*
	$(call install,--editable .)
	@touch $@
