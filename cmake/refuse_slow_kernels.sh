#!/bin/sh
# Runs a CUDA compiler command, and fails it if registers spill or wgmma is serialised, which ptxas only remarks on.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
case $output in
*"Potential Performance Loss"* | *"are spilled"* | *"is injected"* | *"setmaxnreg"*)
    echo "error: this kernel would be slow, for the reason above" >&2
    exit 1
    ;;
esac
exit $status
