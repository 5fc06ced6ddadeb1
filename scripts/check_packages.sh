#!/bin/bash
# Installs the committed tree every way that users do, outside the checkout, and runs what it got.
# Usage: scripts/check_packages.sh [wheel] [sdist] [git] [cmake] [subdirectory]   (default: all)
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
python=$(command -v "${PYTHON:-python3}" | xargs realpath --no-symlinks)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone --quiet "$root" "$work/source"
cd "$work"
unset PYTHONPATH

# Every way compiles the same sources. With the same relative paths, ccache does that only once.
export TMPDIR=$work CCACHE_BASEDIR=$work CCACHE_NOHASHDIR=1 SKBUILD_BUILD_DIR=build/package
if command -v ninja >/dev/null; then export CMAKE_GENERATOR=Ninja; fi

# Installs one requirement into a fresh environment, which has no PyTorch.
check_python() {
  rm -rf venv
  "$python" -m venv venv
  venv/bin/pip install --quiet "$1"
  local answer
  answer=$(venv/bin/infiniops generate --prompt "What is the capital of France?")
  echo "$answer"
  [[ $answer == *Paris* ]]
  venv/bin/python source/examples/python/numpy_mlp.py
  local package
  package=$(echo venv/lib/python*/site-packages/infini/ops)
  ls "$package"/{py.typed,_native.pyi,include/infini/ops.h} >/dev/null
  test ! -e "$package/../__init__.py"
  test ! -e "$package/include/tensor.h"
}

check_example() {
  local build=source/build/example
  rm -rf $build
  cmake -S source/examples/cpp -B $build -DCMAKE_BUILD_TYPE=Release --log-level=WARNING "$@"
  cmake --build $build --parallel "$(nproc)"
  $build/decoder_layer
}

for way in ${*:-wheel sdist git cmake subdirectory}; do
  echo "== $way"
  case $way in
    wheel)
      "$python" -m pip wheel --quiet --no-deps --wheel-dir dist ./source
      check_python dist/*.whl
      check_example -DCMAKE_PREFIX_PATH="$(echo "$work"/venv/lib/python*/site-packages/infini/ops)"
      ;;
    sdist)
      "$python" -m build --sdist --outdir dist source >/dev/null
      check_python dist/*.tar.gz
      ;;
    git) check_python "git+file://$work/source" ;;
    cmake)
      # As InfiniCore does it: one target, and neither find_package nor pkg-config.
      cmake -S source -B source/build/cpp --log-level=WARNING -DWITH_TORCH=ON \
        -DPython_EXECUTABLE="$python"
      cmake --build source/build/cpp --parallel "$(nproc)" --target infiniops
      cmake --install source/build/cpp --prefix prefix >/dev/null
      rm -rf source/build/cpp
      test -e prefix/lib/libinfiniops_torch.so
      c++ -std=c++17 source/tests/cpp/short_headers_test.cc -o short_headers -Iprefix/include \
        -Lprefix/lib -linfiniops -lgmock_main -lgmock -lgtest
      LD_LIBRARY_PATH=prefix/lib ./short_headers
      check_example -DCMAKE_PREFIX_PATH="$work/prefix"
      ;;
    subdirectory) check_example -DINFINI_OPS_SOURCE="$work/source" ;;
    *) echo "unknown way: $way" >&2 && exit 2 ;;
  esac
done
