#!/bin/sh
# Runs a compiler, and fails if ptxas had to serialize wgmma. It says so only in a note, and the
# kernel still works, at a fraction of its speed.
messages=$("$@" 2>&1)
status=$?
[ -z "$messages" ] || printf '%s\n' "$messages" >&2
case $messages in
  *"wgmma.mma_async instructions are serialized"*) exit 1 ;;
esac
exit $status
