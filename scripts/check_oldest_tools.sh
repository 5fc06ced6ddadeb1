#!/usr/bin/env bash
# Holds the project to the least versions that the README names. It builds and tests the library
# with GCC 11 and CMake 3.25, configures the NVIDIA kernels with that CMake, and checks the Python
# sources against the language and standard library of 3.10. Needs Debian's g++-11, and nvcc.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} work=$PWD/build/oldest

[ -d "$work/tools" ] ||
  "$python" -m pip --disable-pip-version-check install --quiet --target "$work/tools" "cmake==3.25.*"
bin=$work/tools/cmake/data/bin

"$bin/cmake" -S . -B "$work/cpu" -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER=g++-11 \
  -DWITH_NVIDIA=OFF -DWITH_TESTS=ON
"$bin/cmake" --build "$work/cpu"
"$bin/ctest" --test-dir "$work/cpu" --output-on-failure
"$bin/cmake" -S . -B "$work/cuda" -G Ninja --log-level=WARNING -DWITH_NVIDIA=ON
"$python" -m mypy --python-version 3.10 --cache-dir "$work/mypy" python
