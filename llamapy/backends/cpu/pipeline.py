"""The part of numba's compiler that kernels need: from Python to LLVM's IR, and no further.

By default numba also optimises each helper with all that it calls, and makes machine code of it. Here only
whole kernels ever run, and `build.py` does both once for those.
"""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
from numba.core import compiler, typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_machinery import PassManager

# Kernels have no arrays, closures, generators or `with`, which most of numba's passes are for.
PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.DeadBranchPrune,
    untyped_passes.GenericRewrites,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[PassManager]:
        self.state.library = Unlinked(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        passes = PassManager("kernel")
        for one in PASSES:
            passes.add_pass(one)
        passes.finalize()
        return [passes]


class Unlinked(JITCodeLibrary):
    """One function's IR. What it calls stays in `callees`."""

    codegen = SimpleNamespace(set_env=lambda *_: None)  # it has no address to hand Python objects to

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.modules: list[str] = []
        self.callees: list[JITCodeLibrary] = []

    def add_ir_module(self, module: Any) -> None:
        self.modules.append(str(module))

    def add_linking_library(self, library: JITCodeLibrary) -> None:
        self.callees.append(library)

    def get_pointer_to_function(self, name: str) -> int:
        return 0


def link(module: llvm.ModuleRef, libraries: Iterable[JITCodeLibrary]) -> None:
    """Add these functions to the module, and all that they call."""
    seen, waiting = set(), list(libraries)
    while waiting:
        if (library := waiting.pop()) in seen:
            continue
        seen.add(library)
        if isinstance(library, Unlinked):
            waiting += library.callees
            for text in library.modules:
                module.link_in(llvm.parse_assembly(text))
        else:  # one of numba's own, such as `min`
            module.link_in(library._get_module_for_linking(), preserve=True)
