#!/usr/bin/env bash
# Builds the library for 64-bit Arm, and runs the C++ tests under QEMU: on a CPU that has the `i8mm`
# level, and on one that has dot products but must stay at `baseline`. It shows nothing about speed.
# Needs Debian's g++-aarch64-linux-gnu, qemu-user and googletest.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$PWD/build/arm

cross=(-G Ninja --log-level=WARNING -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++)

if [ ! -d "$work/gtest" ]; then
  cmake -S /usr/src/googletest -B "$work/gtest-build" "${cross[@]}" \
    -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_INSTALL_PREFIX="$work/gtest"
  cmake --build "$work/gtest-build" --target install
fi
cmake -S . -B "$work/cpu" "${cross[@]}" -DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64 \
  -DCMAKE_PREFIX_PATH="$work/gtest" -DWITH_NVIDIA=OFF -DWITH_TESTS=ON
cmake --build "$work/cpu" --target public_test own_tensor_view_test core_test decoder_layer

export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu
QEMU_CPU=max EXPECTED_CPU_LEVEL=i8mm ctest --test-dir "$work/cpu" --output-on-failure
QEMU_CPU=neoverse-n1 EXPECTED_CPU_LEVEL=baseline ctest --test-dir "$work/cpu" --output-on-failure
