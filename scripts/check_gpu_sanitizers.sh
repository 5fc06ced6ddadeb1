#!/usr/bin/env bash
# The case tables under compute-sanitizer. Does nothing on a machine without an NVIDIA GPU.
# Arguments go to pytest. TOOLS narrows the run, JOBS sets the processes, and LOGS their folder.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} jobs=${JOBS:-4} logs=${LOGS:-build/gpu-sanitizers}

if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "No GPU: compute-sanitizer was not run."
  exit 0
fi

# With neither PyTorch's pool nor the tests' guard bytes around it, a tensor ends where its
# allocation does, and a stray read of one byte shows.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1 OMP_NUM_THREADS=1

# pytest-xdist's workers do not start under a sanitizer. Kernels are not filtered by name, since
# racecheck then crashes cuBLAS's.
run_shard() {
  local tool=$1 shard=$2 log=$logs/$1-$2.log status=0 options=() test_options=()
  case $tool in
    memcheck) options=(--padding 1024 --track-stream-ordered-races all --report-api-errors explicit) ;;
    racecheck)
      options=(--racecheck-num-workers $(($(getconf _NPROCESSORS_ONLN) / jobs + 1)))
      test_options=(--grid-limit 1024) # A million blocks would take it hours.
      ;;
  esac
  INFINI_OPS_TEST_SANITIZER=$tool compute-sanitizer --tool "$tool" "${options[@]}" \
    --error-exitcode 1 --show-backtrace device \
    --target-processes application-only --port $((49152 + 16 * shard)) \
    "$python" -m pytest tests/ops --verbose --tb=short --device cuda --shard "$shard/$jobs" \
    "${test_options[@]}" "${@:3}" > "$log" 2>&1 || status=1
  if grep --max-count 1 'Internal Sanitizer Error' "$log"; then status=1; fi
  echo "$log: $(grep -E '^=.*( passed| failed|SUMMARY)' "$log" | tr -d = | xargs)"
  return $status
}

mkdir -p "$logs"
status=0
for tool in ${TOOLS:-memcheck racecheck initcheck}; do
  shards=()
  for shard in $(seq "$jobs"); do
    run_shard "$tool" "$shard" "$@" &
    shards+=($!)
  done
  for process in "${shards[@]}"; do wait "$process" || status=1; done
done
exit $status
