#!/usr/bin/env bash
# The C++ tests and the fuzzers under ASan and UBSan, built with Clang, and the concurrency tests
# under TSan, built with GCC. Needs Debian's clang, libclang-rt-dev, libomp-dev and libgtest-dev.
set -euo pipefail
cd "$(dirname "$0")/.."
seconds=${FUZZ_SECONDS:-20}

build() {
  local folder=$1 compiler=$2 flags=$3
  shift 3
  cmake -S . -B "$folder" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Sanitize -DWITH_NVIDIA=OFF \
    -DWITH_TESTS=ON -DCMAKE_CXX_COMPILER="$compiler" -DCMAKE_CXX_FLAGS="-O1 $flags" "$@"
  cmake --build "$folder"
}

build build/asan clang++ \
  "-gline-tables-only -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all" -DWITH_FUZZERS=ON
ctest --test-dir build/asan --output-on-failure
for fuzzer in schema dlpack call format; do
  mkdir -p "build/asan/corpus/$fuzzer"
  [ $fuzzer != schema ] || echo "f.g(Tensor(a|b) x, int[2]? y=[1, 2], str z='a', Tensor(a!) out)" \
    > build/asan/corpus/schema/seed
  OMP_NUM_THREADS=1 "build/asan/tests/fuzz/${fuzzer}_fuzzer" "build/asan/corpus/$fuzzer" -verbosity=0 \
    -max_total_time="$seconds" -max_len=256 -len_control=0 -timeout=10 -artifact_prefix=build/asan/
done

# OpenMP's runtime is not instrumented, so TSan would take its barriers for races.
build build/tsan g++ "-g1 -fsanitize=thread"
OMP_NUM_THREADS=1 setarch -R build/tsan/tests/cpp/public_test --gtest_filter='Concurrency.*'
