#!/usr/bin/env bash
# The kernel tests on an emulated Arm CPU. Needs Debian's qemu-user and mmdebstrap.
set -euo pipefail
cd "$(dirname "$0")/.."
root="$PWD/build/arm"

if [ ! -x "$root/python" ]; then
    rm -rf "$root"
    mkdir -p build
    mmdebstrap --quiet --variant=extract --mode=chrootless --architectures=arm64 \
        --include=python3,libstdc++6 bookworm "$root"
    .venv/bin/pip install --quiet --target "$root/packages" --only-binary :all: --python-version 3.11 \
        --platform=manylinux_2_{17..36}_aarch64 . pytest
    rm -r "$root"/packages/llamapy* # only its dependencies: the tests run on the working tree
    # A script stands in for the interpreter, so that the processes that compile kernels are emulated too.
    cat >"$root/python" <<'END'
#!/bin/sh
root=$(dirname "$0")
exec qemu-aarch64 -cpu neoverse-n1 -L "$root" -0 "$0" -E PYTHONHOME="$root/usr" "$root/usr/bin/python3.11" "$@"
END
    chmod +x "$root/python"
fi

PYTHONPATH="$root/packages" "$root/python" -m pytest tests/test_kernels.py "$@"
