"""The CPU as a device: vector kernels from LLVM, queued and then run by a team of threads."""

from __future__ import annotations

import dataclasses
import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gaugehmc.jit import native
from gaugehmc.jit.device import Launch, Program
from gaugehmc.jit.direct import HostMemory
from gaugehmc.jit.fields import Field
from gaugehmc.jit.kernel import Kernel, trace_kernel
from gaugehmc.jit.layout import Neighbours
from gaugehmc.jit.llvm_kernel import ENTRY_POINT, kernel_ir
from gaugehmc.jit.stencil import Stencil
from gaugehmc.jit.threads import HEADER_WORDS, Team, meeting_launch
from gaugehmc.jit.vector_lowering import VectorLowering
from gaugehmc.parallel.ranks import own_cores
from manifolds.tracing import Array
from manifolds.tracing.graph import Kind

# Work is counted in vector operations, of which a core does a few in a nanosecond.
_WORK_TO_WAKE_A_THREAD = 200_000
_WORK_TO_SHARE_A_LAUNCH = 5_000
_WORK_PER_PIECE = 2_000_000  # helping with less would cost more in cache misses than it saves
_MAX_QUEUED_WORK = 1_000_000_000  # so that Ctrl-C is soon noticed
_MAX_QUEUED_LAUNCHES = 1024
_CACHED_BYTES = 8 * 2**20


@functools.lru_cache(maxsize=128)
def _load(ir: str) -> native.NativeFunction:
    return native.NativeFunction(ir, ENTRY_POINT)


class Cpu(HostMemory):
    """A vector has room for `copies` times the `lanes` that points take."""

    def __init__(
        self, threads: int | None = None, lanes: int | None = None, copies: int = 1
    ) -> None:
        self.lanes, self.copies = lanes or native.host().lanes, copies
        self.single_lanes = 2 * self.lanes
        self._team = Team(threads or len(own_cores()))
        self._queue: list[bytes] = []
        self._owners: list[Any] = []
        self._work = self._most_blocks = 0
        self._script: list[Any] | None = None
        """While recording: the launches before each call, and that call."""

    def flush(self) -> None:
        if not self._queue or self._script is not None:
            return
        queue, owners, work, blocks = self._taken()
        cost_of_a_thread = _WORK_TO_WAKE_A_THREAD + len(queue) * _WORK_TO_SHARE_A_LAUNCH
        threads = min(self._team.size, blocks, max(work // cost_of_a_thread, 1))
        self._team.run(b"".join(queue), len(queue), threads, owners)

    wait = flush

    def between(self, call: Callable[[], None]) -> None:
        if self._script is None:
            self.flush()
            call()
        else:
            self._script.append((self._taken(), call))

    def recorded(self, launches: Callable[[], None]) -> Callable[[int], None]:
        """They are copied into the queue as they were packed, which takes no time in Python."""
        self.flush()
        script = self._script = []
        try:
            launches()
        finally:
            self._script, (queue, owners, work, blocks) = None, self._taken()

        def repeat(count: int) -> None:
            at_once = 1 if script else max(_MAX_QUEUED_WORK // work, 1)
            for done in range(0, count, at_once):
                for piece, call in script:
                    self._enqueue(*piece)
                    self.flush()
                    call()
                copies = min(at_once, count - done)
                self._enqueue(queue * copies, owners, work * copies, blocks)

        return repeat

    def meeting(self, own: Array, step: int, others: Sequence[Array]) -> Callable[[], None]:
        """A launch that adds to a counter in shared memory, and waits for others to reach it."""
        packed = meeting_launch(own.ctypes.data, step, [x.ctypes.data for x in others])
        return lambda: self._enqueue([packed], None, 1, 1)

    def _taken(self) -> tuple[list[bytes], list[Any], int, int]:
        taken = self._queue, self._owners, self._work, self._most_blocks
        self._queue, self._owners, self._work, self._most_blocks = [], [], 0, 0
        return taken

    def _enqueue(self, launches: list[bytes], owner: Any, work: int, blocks: int) -> None:
        self._queue += launches
        self._owners.append(owner)
        self._work += work
        if blocks > self._most_blocks:
            self._most_blocks = blocks
        is_full = self._work > _MAX_QUEUED_WORK or len(self._queue) >= _MAX_QUEUED_LAUNCHES
        if is_full:
            self.flush()

    def for_chains(self, chains: int) -> Cpu:
        """With lanes no wider than it takes to give each thread a block of single points."""
        wanted = 1 << max(-(-chains // self._team.size) - 1, 0).bit_length()
        if wanted >= self.lanes:
            return self
        return Cpu(self._team.size, wanted, self.copies * self.lanes // wanted)

    def compile(
        self, stencil: Stencil, fields: Mapping[str, Field], parameters: Sequence[Any]
    ) -> Program:
        traced = trace_kernel(stencil, fields, parameters)
        body = VectorLowering(self.copies).subroutine(traced.body)
        kernel = dataclasses.replace(traced, body=body)
        # The one count misses the turns of loops, and the other what a function expands to.
        block_work = max(body.size, traced.body.operations.total()) + len(body.inputs)
        footprint = sum(fields[name].array.nbytes for name in stencil.field_names)
        ir = kernel_ir(kernel, footprint > _CACHED_BYTES, self._team.size > 1 or kernel.has_halo)
        return functools.partial(self._bind, kernel, _load(ir), block_work)

    def _bind(
        self,
        kernel: Kernel,
        function: native.NativeFunction,
        block_work: int,
        stencil: Stencil,
        fields: Mapping[str, Field],
        neighbours: Neighbours,
    ) -> Launch:
        table, data = stencil.table(fields), [node.attr.values for node in kernel.body.data]
        blocks, columns = neighbours.entries.shape
        # The last block, too, looks one line ahead.
        entries, irregular = np.pad(neighbours.entries, [(0, 1), (0, 0)]), neighbours.irregular
        owned = (function, table, entries, irregular, data)

        words = "q" * (HEADER_WORDS + 5 + 2 * kernel.fields)
        words += "".join("d" if kind is Kind.REAL else "q" for kind in kernel.argument_kinds)
        pack = struct.Struct(words).pack
        geometry = (entries.ctypes.data, columns, irregular.ctypes.data)
        data_addresses = [array.ctypes.data for array in data]
        takes_arrays = Kind.DATA in kernel.parameters
        piece = max(_WORK_PER_PIECE // (block_work * len(table)), 1)
        head = (function.address, blocks, len(words), piece, table.ctypes.data)

        def launch(given: Sequence[Field], parameters: Sequence[Any], rows: int) -> None:
            if takes_arrays:
                copies = [np.array(x, float, order="C") if np.ndim(x) else x for x in parameters]
                self._owners.append(copies)
                parameters = [x.ctypes.data if np.ndim(x) else x for x in copies]
            handles = [word for field in given for word in (field.address, field.numbers)]
            packed = pack(*head, rows, *geometry, *handles, *parameters, *data_addresses)
            self._enqueue([packed], (owned, given), rows * blocks * block_work, blocks)

        return launch
