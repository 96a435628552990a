"""Turns LLVM IR into machine code, and loads that into this process."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from gaugehmc.jit.cache import cached


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: str

    @property
    def lanes(self) -> int:
        """Doubles in its widest vector: AVX-512, AVX2, or else NEON and SSE."""
        features = self.features.split(",")
        return 8 if "+avx512f" in features else 4 if "+avx2" in features else 2

    @property
    def registers(self) -> int:
        """For vectors."""
        return 16 if self.triple.startswith("x86") and self.lanes < 8 else 32

    def machine(self) -> Any:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.name, self.features, opt=2, jit=True)

    def parse(self, ir: str) -> Any:
        module = llvm.parse_assembly(ir)
        module.triple = self.triple
        module.data_layout = str(self.machine().target_data)
        module.verify()
        return module

    def object_code(self, ir: str) -> bytes:
        """The code generator alone: the graph has done what the optimiser would."""
        return self.machine().emit_object(self.parse(ir))


@functools.cache
def host() -> Processor:
    features = llvm.get_host_cpu_features()
    if os.environ.get("GAUGEHMC_AVX512", "").strip() == "0":
        features.update({name: False for name in features if name.startswith(("avx512", "avx10"))})
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten())


class NativeFunction:
    """The `address` of a compiled function, valid while this object lives."""

    def __init__(self, ir: str, name: str) -> None:
        processor = host()
        key = f"{llvm.llvm_version_info} {processor}\n{ir}"
        code = cached(key, lambda: processor.object_code(ir))
        self._engine = llvm.create_mcjit_compiler(processor.parse(""), processor.machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self._code = code
        self.address: int = self._engine.get_function_address(name)
