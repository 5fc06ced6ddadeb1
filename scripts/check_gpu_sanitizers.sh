#!/usr/bin/env bash
# The case tables under compute-sanitizer. Does nothing on a machine without an NVIDIA GPU.
# Arguments go to pytest; TOOLS and FILES narrow the run, and JOBS sets the number of processes.
# A dozen have run an 80 GB device out of memory.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "No GPU: compute-sanitizer was not run."
  exit 0
fi

export OMP_NUM_THREADS=1
# One process for each tool and file: pytest-xdist's workers do not start under a sanitizer.
# Kernels are not filtered by name, since racecheck then crashes cuBLAS's.
for tool in ${TOOLS:-memcheck racecheck initcheck}; do
  printf "$tool %s\n" ${FILES:-tests/ops/test_*.py}
done | xargs --max-procs="${JOBS:-4}" --max-lines=1 bash -c '
  tool=${*: -2:1} file=${*: -1}
  log=$(compute-sanitizer --tool "$tool" --error-exitcode 1 --print-limit 10 \
    "$0" -m pytest -q --tb=short --device cuda "${@:1:$#-2}" "$file" 2>&1) && status=0 || status=1
  [ $status = 0 ] || echo "$log"
  echo "$tool $file: $(grep -E "passed|failed|SUMMARY" <<< "$log" | tail -n 2 | xargs)"
  exit $status' "$python" "$@"
