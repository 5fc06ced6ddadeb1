#!/usr/bin/env bash
# On a machine with an NVIDIA GPU: builds, runs every case table at every CPU and GPU level, fails
# if a kernel never ran, and then runs the other quick tests. Arguments go to one run of pytest in
# place of those two. JOBS sets the number of processes.
#
# It downloads nothing, so PYTHON must have the packages of pyproject.toml. The package stays in
# build/gpu-site: put that on PYTHONPATH to run the benchmarks or the sanitizers next.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} jobs=${JOBS:-$(getconf _NPROCESSORS_ONLN)} site=$PWD/build/gpu-site

nvidia-smi --list-gpus
rm -rf "$site"
CMAKE_BUILD_PARALLEL_LEVEL=$jobs "$python" -m pip --disable-pip-version-check install --quiet \
  --no-index --no-deps --no-build-isolation --no-compile --target "$site" -Cbuild-dir=build/gpu \
  -Ccmake.define.WITH_NVIDIA=ON -Ccmake.define.WITH_TORCH=ON -Ccmake.define.WITH_TESTS=ON .
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}
echo "Built in $SECONDS s."
"$python" -m infini.ops info

status=0
run() {
  "$python" -m pytest --quiet --tb=short --durations 5 --numprocesses "$jobs" --dist worksteal "$@" ||
    status=1
}
if [ $# -gt 0 ]; then
  run "$@"
else
  run tests/ops --device cpu --device cuda -m "not alone" --every-kernel
  run tests --ignore tests/ops --device cpu --device cuda -m "not slow and not network"
fi
exit $status
