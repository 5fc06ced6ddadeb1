# `make run`, `make test`, `make bench`, `make lint` and `make check-all`. See CONTRIBUTING.md.

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/wheel
# For example: make run ARGS='--prompt "Hello" --device cuda'
ARGS ?=
CMAKE_ARGS ?=
TIDY_ARGS ?=

BIN := $(abspath $(VENV))/bin
PY := "$(BIN)/python"
CMAKE := "$(BIN)/cmake"
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell getconf _NPROCESSORS_ONLN)
export CMAKE_ARGS

# With one name for the compiler and relative paths, ccache serves every build of every checkout.
ifeq ($(origin CXX),default)
export CXX := c++
endif
export CCACHE_BASEDIR ?= $(CURDIR)
export CCACHE_NOHASHDIR ?= 1

PIP := $(PY) -m pip --disable-pip-version-check install --quiet --constraint constraints.txt
INSTALL := $(PIP) --no-build-isolation --config-settings=build-dir=$(BUILD)
PYTEST := $(PY) -m pytest --numprocesses logical --dist worksteal
VLLM_PYTEST := "$(abspath $(VENV))/vllm/bin/python" -m pytest tests/plugin
PORTABILITY := $(CMAKE) -S . -B build/portability -G Ninja --log-level=WARNING \
  -DWITH_CPU=OFF -DWITH_NVIDIA=OFF -DWITH_PORTABILITY_TESTS=ON

CXX_FILES = $(shell find include src tests examples -regex '.*\.\(h\|cc\|cu\|cuh\)')

# The parts of `make check-all`, each of which also runs alone. `.ci/run` is the first line.
CHECKS := compile-cuda test test-emulator test-registries test-vllm lint
CHECKS += test-slow test-vllm-slow compile-hip docs check-packages check-oldest-tools check-ascend check-arm check-sanitizers

.PHONY: $(CHECKS) run test-gpu bench format platform-table emulator check-all install install-dev clean

run: install
	"$(BIN)/infiniops" generate --prompt "What is the capital of France, and what is it known for?" $(ARGS)

test: install-dev
	"$(BIN)/ctest" --test-dir $(BUILD) --output-on-failure
	$(PYTEST) $(or $(ARGS),--every-kernel)

# With the Python that is already there, and no download.
test-gpu:
	PYTHON=$(PYTHON) scripts/test_gpu.sh $(ARGS)

bench: install-dev
	$(PY) -m benchmarks $(ARGS)

# The NVIDIA kernels are linted once `make compile-cuda` has run.
lint: install-dev
	@clang-format --dry-run --Werror $(CXX_FILES)
	$(PY) -m ruff format --check
	$(PY) -m ruff check
	$(PY) -m mypy
	$(PORTABILITY) -DWITH_FUZZERS=ON > /dev/null
	$(PY) scripts/tidy.py $(TIDY_ARGS) $(BUILD) $$(ls -d build/cuda 2> /dev/null) build/portability

format: install-dev
	@clang-format -i $(CXX_FILES)
	$(PY) -m ruff format

# Needs nvcc but no GPU.
compile-cuda: $(VENV)/tools
	$(CMAKE) -S . -B build/cuda -G Ninja -DWITH_CPU=OFF -DWITH_NVIDIA=ON \
	  -DINFINI_OPS_CUDA_ARCHITECTURES=90a -DINFINI_OPS_FORBID_SERIALIZED_WGMMA=ON
	$(CMAKE) --build build/cuda

emulator: $(VENV)/tools
	$(PORTABILITY)
	$(CMAKE) --build build/portability --target emulator

# The portable GPU kernels on the CPU, at warp widths 32, 64 and 128.
test-emulator: install-dev emulator
	$(PYTEST) tests/emulator tests/ops --emulator build/portability/tests/emulator $(or $(ARGS),--every-kernel)

test-registries: install-dev compile-cuda emulator
	$(PY) -m pytest tests/builds/test_registries.py -m ""

# The vLLM plug-in, on the GPU if there is one.
test-vllm: install-dev $(VENV)/vllm-tools
	$(VLLM_PYTEST) $(ARGS)

test-vllm-slow: install-dev $(VENV)/vllm-tools
	$(VLLM_PYTEST) --numprocesses logical --dist loadfile -m slow

platform-table: install-dev compile-cuda emulator
	$(PY) scripts/platform_table.py

# Needs hipcc but no GPU.
compile-hip: $(VENV)/tools
	$(PORTABILITY)
	$(CMAKE) --build build/portability --target hip_objects

# Needs Doxygen. Open build/site/index.html.
docs: install-dev
	$(PIP) "mkdocs>=1.6,<2" pygments
	$(PY) scripts/build_docs.py build/site

check-all: TIDY_ARGS = --all
check-all: $(CHECKS)

test-slow: install-dev
	$(PYTEST) -m "slow and not alone"
	$(PY) -m pytest -m alone
	PROPERTY_EXAMPLES=100 $(PYTEST) tests/properties

check-packages: $(VENV)/dev-tools
	PYTHON=$(PY) scripts/check_packages.sh

check-oldest-tools: install-dev
	PYTHON=$(PY) scripts/check_oldest_tools.sh

check-ascend: $(VENV)/dev-tools
	PYTHON=$(PY) scripts/check_ascend_headers.sh

check-arm: $(VENV)/tools
	scripts/check_arm.sh

check-sanitizers: $(VENV)/tools
	scripts/check_sanitizers.sh

install: $(VENV)/tools
	@echo "Building infiniops; the first time takes a few minutes."
	$(INSTALL) -Ccmake.define.WITH_TORCH=OFF -Ccmake.define.WITH_TESTS=OFF .

install-dev: $(VENV)/dev-tools
	@echo "Building infiniops with its PyTorch backend and its C++ tests."
	$(INSTALL) -Ccmake.define.WITH_TORCH=ON -Ccmake.define.WITH_TESTS=ON .

$(VENV)/tools:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "infiniops needs Python 3.10 or later: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) cmake ninja nanobind scikit-build-core
	touch $@

# Before the build, which compiles against the installed torch.
$(VENV)/dev-tools: $(VENV)/tools pyproject.toml constraints.txt
	$(PY) -c 'import tomllib; extras = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]; print(*extras["test"], *extras["lint"], sep="\n")' > $@.txt
	$(PIP) --requirement $@.txt
	touch $@

$(VENV)/vllm-tools: $(VENV)/dev-tools scripts/vllm_environment.sh
	PYTHON=$(PY) scripts/vllm_environment.sh $(VENV)/vllm
	touch $@

clean:
	rm -rf build
