#!/usr/bin/env bash
# The kernel tests on an emulated Arm CPU. Needs Debian's qemu-user, and micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."
root="$PWD/build/arm"

if [ ! -x "$root/python" ]; then
    rm -rf "$root"
    CONDA_OVERRIDE_GLIBC=2.34 micromamba create --yes --quiet --no-pyc --prefix "$root" --channel conda-forge \
        --platform linux-aarch64 python=3.14 libstdcxx sysroot_linux-aarch64=2.34
    .venv/bin/pip install --quiet --target "$root/packages" --only-binary :all: --python-version 3.14 \
        --platform=manylinux_2_{17..34}_aarch64 . pytest
    rm -r "$root"/packages/llamapy* # only its dependencies: the tests run on the working tree
    # A script stands in for the interpreter, so that the processes that compile kernels are emulated too.
    cat >"$root/python" <<'END'
#!/bin/sh
root=$(dirname "$0")
exec qemu-aarch64 -cpu neoverse-n1 -L "$root/aarch64-conda-linux-gnu/sysroot" -0 "$0" \
    -E PYTHONHOME="$root" -E LD_LIBRARY_PATH="$root/lib" "$root/bin/python3.14" "$@"
END
    chmod +x "$root/python"
fi

PYTHONPATH="$root/packages" "$root/python" -m pytest tests/backends/test_kernels.py "$@"
