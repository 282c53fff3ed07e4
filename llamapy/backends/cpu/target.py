"""The CPU that kernels are compiled for: this one, unless numba's usual variables name another."""

import os
from functools import cache
from typing import Any, NamedTuple

import numpy as np


class Target(NamedTuple):
    cpu: str
    features: str  # as LLVM spells them: "+avx2,-avx512f"

    def has(self, *features: str) -> bool:
        return {f"+{feature}" for feature in features} <= set(self.features.split(","))

    @property
    def instruction_set(self) -> str:
        if self.has("avx512f", "avx512bw", "avx512vnni"):
            return "avx512-vnni"
        if self.has("avx2", "fma", "f16c"):
            return "avx-vnni" if self.has("avxvnni") else "avx2"
        return "neon" if self.has("dotprod") else "portable"

    @property
    def is_amd(self) -> bool:
        return self.has("sse4a")

    @property
    def multiplies_bf16(self) -> bool:
        """Twice as fast as floats. Intel's cores have the instruction too, but may not gain by it."""
        return self.instruction_set == "avx512-vnni" and self.has("avx512bf16") and self.is_amd

    def machine(self) -> Any:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        return target.create_target_machine(self.cpu, self.features, opt=3, jit=True)


def current_target() -> Target:
    (cpu, features), chosen = _host(), os.environ.get("NUMBA_CPU_NAME")
    # A virtual machine may hide its CPU's name, so features count for more than a "generic" host does.
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if chosen == "generic" else features)
    return Target(chosen or cpu, features)


@cache
def _host() -> Target:
    import llvmlite.binding as llvm  # here, so that the reference back end runs without it

    features = llvm.get_host_cpu_features()
    simd = np.show_config("dicts").get("SIMD Extensions", {})
    if "ASIMDDP" in simd.get("baseline", []) + simd.get("found", []):  # LLVM does not look for this on Arm
        features["dotprod"] = True
    return Target(llvm.get_host_cpu_name(), features.flatten())
