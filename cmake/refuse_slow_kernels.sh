#!/bin/sh
# Runs a CUDA compiler command. For a Hopper kernel, fails it if registers spill or wgmma is serialised, which ptxas only
# remarks on. Portable kernels keep the warning: a spill for one of their many targets must not stop a user's build.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
case $* in
*code=sm_90a*) ;;
*) exit $status ;;
esac
case $output in
*"Potential Performance Loss"* | *"are spilled"* | *"is injected"* | *"setmaxnreg"*)
    echo "error: this kernel would be slow, for the reason above" >&2
    exit 1
    ;;
esac
exit $status
