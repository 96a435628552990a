"""The LLVM function that runs a kernel over a range of the neighbour table's blocks.

It is `void kernel(ptr arguments, i64 begin, i64 end)`. The arguments are 64-bit words: the row
table, the number of rows, the neighbour entries, their columns, the irregular neighbours; then each
field's address and its numbers for each site; then the parameters and the data.
"""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any, NamedTuple

import numpy as np

from gaugehmc.jit.kernel import Kernel, Operand
from gaugehmc.jit.llvm_emitter import SCALAR_TYPES, Emitter, Module, Stored, Value
from manifolds.tracing.graph import Kind, Node

ENTRY_POINT = "kernel"

_CACHE_LINE = 64
# The hardware keeps up with smaller operands by itself, and larger ones wait on arithmetic.
_LEAST_PREFETCHED, _MOST_PREFETCHED_LINES = 3, 128
# A row that reads more than this from the caches is held up by their bandwidth, not their latency.
_MOST_LINES_IN_CACHE = 256
_OPERATIONS_BETWEEN_PREFETCHES = 32


class _Line(NamedTuple):
    """A cache line of an operand."""

    progress: float
    start: str
    number: int
    is_written: bool


def _element(operand: Operand) -> str:
    return "float" if operand.dtype == np.float32 else SCALAR_TYPES[operand.kind]


def _define_reorder(kernel_module: Module, element: str, source_lanes: int) -> None:
    """Copies a neighbour whose lanes are out of place into a buffer, where they are in place."""
    out, lanes = Emitter(kernel_module), kernel_module.lanes
    vector = f"<{lanes} x {element}>"

    def copy_each(fetch: Any) -> None:
        def turn(i: str, _: list[str]) -> None:
            target = out.element("%buffer", i, vector)
            out.lines.append(f"store {vector} {fetch(i)}, ptr {target}, align 4")

        out.counted_loop(0, "%size", turn)
        out.lines.append("br label %done")

    def vector_at(start: str, index: str) -> str:
        return out.element(start, index, f"<{source_lanes} x {element}>")

    def block_of(slot: str) -> str:
        block = out.emit(f"lshr i64 {slot}, {source_lanes.bit_length() - 1}")
        return vector_at("%field", out.emit(f"mul i64 {block}, %stride"))

    def exchanged(swap: int, i: str) -> str:
        order = f"<{lanes} x i32> <{', '.join(f'i32 {lane ^ swap}' for lane in range(lanes))}>"
        loaded = out.emit(f"load {vector}, ptr {vector_at(source, i)}, align 4")
        return out.emit(f"shufflevector {vector} {loaded}, {vector} poison, {order}")

    def gathered(i: str) -> str:
        result = "poison"
        for lane, start in enumerate(starts):
            number = out.emit(f"load {element}, ptr {vector_at(start, i)}")
            result = out.emit(f"insertelement {vector} {result}, {element} {number}, i32 {lane}")
        return result

    source, swaps = block_of("%entry.slot"), range(1, lanes if source_lanes == lanes else 0)
    pattern = out.emit(f"and i64 %entry.slot, {lanes - 1 - 2**63}")
    cases = " ".join(f"i64 {swap}, label %swap{swap}" for swap in swaps)
    out.lines.append(f"switch i64 {pattern}, label %gather [{cases}]")
    for swap in swaps:
        out.enter(f"swap{swap}")
        copy_each(functools.partial(exchanged, swap))
    out.enter("gather")
    slots = out.element("%irregular", out.emit("xor i64 %entry.slot, -1"), f"[{lanes} x i32]")
    starts = []
    for lane in range(lanes):
        slot = _load_index(out, slots, lane)
        within = out.emit(f"and i64 {slot}, {source_lanes - 1}")
        starts.append(out.element(block_of(slot), within, element))
    copy_each(gathered)
    out.enter("done")
    out.finish(
        f"internal void @reorder.{element}.{source_lanes}(ptr %buffer, ptr %field, i64 %stride, "
        "i64 %size, i64 %entry.slot, ptr %irregular)"
    )


def _load_index(out: Emitter, table: str, index: Any) -> str:
    entry = out.emit(f"load i32, ptr {out.element(table, index, 'i32')}")
    return out.emit(f"sext i32 {entry} to i64")


class _KernelEmitter(Emitter):
    def __init__(self, module: Module, kernel: Kernel, exceeds_caches: bool) -> None:
        super().__init__(module)
        self.kernel, self.exceeds_caches = kernel, exceeds_caches
        self._wanted: list[_Line] = []
        self._operations_left = 0
        position = itertools.count()

        def argument(kind: Kind) -> str:
            return self._word("%arguments", next(position), kind)

        self.rows, self.row_count = argument(Kind.DATA), argument(Kind.INT)
        self.entries, self.columns = argument(Kind.DATA), argument(Kind.INT)
        self.irregular = argument(Kind.DATA)
        self.fields = [(argument(Kind.DATA), argument(Kind.INT)) for _ in range(kernel.fields)]
        self.parameters = [self.uniform(argument(kind), kind) for kind in kernel.argument_kinds]

    def _word(self, table: str, index: int, kind: Kind = Kind.INT) -> str:
        word = self.emit(f"load {SCALAR_TYPES[kind]}, ptr {self.element(table, index, 'i64')}")
        return self.converted(word, SCALAR_TYPES[kind], self.type(kind, False))

    def _is_prefetched(self, place: int, operand: Operand) -> bool:
        if operand.size < _LEAST_PREFETCHED or operand.lanes != self.lanes or operand.is_repeated:
            return False
        if self.exceeds_caches:
            return self._lines_of(operand) <= _MOST_PREFETCHED_LINES
        # Within the caches, the hardware follows a site's own operands as fast.
        is_scattered = operand.shifted or place >= len(self.kernel.reads)
        return is_scattered and sum(map(self._lines_of, self.kernel.reads)) <= _MOST_LINES_IN_CACHE

    def _lines_of(self, operand: Operand) -> int:
        return -(-operand.size * self.lanes * operand.dtype.itemsize // _CACHE_LINE)

    def _plan_prefetch(self, entries: str, row: str, place: int, operand: Operand) -> None:
        """Of the operand that the table's next line will want."""
        following = self.element(entries, self.columns, "i32")
        start, lines = self._in_block(following, row, place, operand)[0], self._lines_of(operand)
        is_written = place >= len(self.kernel.reads)
        self._wanted += [_Line(i / lines, start, i, is_written) for i in range(lines)]
        # Memory serves several streams at once faster than one after another.
        self._wanted.sort(key=operator.attrgetter("progress"))

    def _prefetch(self, count: int) -> None:
        """A line that will be written is asked for as such, since another core may hold a copy."""
        for _, start, line, is_written in self._wanted[:count]:
            address = ("ptr", self.element(start, line * _CACHE_LINE, "i8"))
            intent, into_l1, as_data = ("i32", str(int(is_written))), ("i32", "3"), ("i32", "1")
            self.lines.append(
                self.call("void", "llvm.prefetch.p0", address, intent, into_l1, as_data)
            )
        del self._wanted[:count]

    def primitive(self, node: Node, *args: Any) -> Value:
        """Prefetches are spread over the arithmetic, which a burst of them would hold up."""
        self._operations_left -= 1
        rounds, within = divmod(self._operations_left, _OPERATIONS_BETWEEN_PREFETCHES)
        if self._wanted and not within:
            # It emits nothing, and keeps the scheduler from gathering them again.
            self.lines.append('fence syncscope("singlethread") seq_cst')
            self._prefetch(-(-len(self._wanted) // max(rounds, 1)))
        return super().primitive(node, *args)

    def counted_loop(self, *args: Any, **kwargs: Any) -> list[str]:
        self._prefetch(len(self._wanted))
        return super().counted_loop(*args, **kwargs)

    def _in_block(self, entries: str, row: str, place: int, operand: Operand) -> tuple[str, ...]:
        """An operand's address if its lanes are in place, that in block 0, and its entry."""
        address, stride = self.fields[operand.field]
        vector = f"<{operand.lanes} x {_element(operand)}>"
        field = self.element(address, self._word(row, 2 * place), vector)
        entry = _load_index(self, entries, self._word(row, 2 * place + 1) if operand.shifted else 0)
        block = self.emit(f"lshr i64 {entry}, {self.lanes.bit_length() - 1}")
        return self.element(field, self.emit(f"mul i64 {block}, {stride}"), vector), field, entry

    def _locate(self, entries: str, row: str, place: int, operand: Operand) -> str:
        """The address of an operand's first vector."""
        in_place, field, entry = self._in_block(entries, row, place, operand)
        if self._is_prefetched(place, operand):
            self._plan_prefetch(entries, row, place, operand)
        if not operand.shifted:
            return in_place
        stride = self.fields[operand.field][1]
        pattern = self.emit(f"and i64 {entry}, {self.lanes - 1 - 2**63}")
        before, reorder, after = self.block, self.label(), self.label()
        is_in_place = self.emit(f"icmp eq i64 {pattern}, 0")
        self.lines.append(f"br i1 {is_in_place}, label %{after}, label %{reorder}")
        self.enter(reorder)
        buffer = self.allocate(operand.size * (2 if self.module.is_single else 1))
        self.lines.append(
            f"call void @reorder.{_element(operand)}.{operand.lanes}(ptr {buffer}, ptr {field}, "
            f"i64 {stride}, i64 {operand.size}, i64 {entry}, ptr {self.irregular})"
        )
        self.lines.append(f"br label %{after}")
        self.enter(after)
        return self.emit(f"phi ptr [{in_place}, %{before}], [{buffer}, %{reorder}]")

    def _one_row(self, entries: str, index: str) -> None:
        kernel = self.kernel
        row = self.element(self.rows, index, f"[{kernel.row_words} x i64]")
        args: list[Any] = []
        for place, operand in enumerate(kernel.reads):
            address = self._locate(entries, row, place, operand)
            args += [
                Stored(address, i, operand.kind, _element(operand)) for i in range(operand.size)
            ]
        first_constant = kernel.row_words - len(kernel.constants)
        for word, kind in enumerate(kernel.constants, first_constant):
            args.append(self.uniform(self._word(row, word, kind), kind))
        places = enumerate(kernel.writes, len(kernel.reads))
        targets = [self._locate(entries, row, place, operand) for place, operand in places]
        self._operations_left = kernel.body.size
        # Every load comes before any store, since a stencil may write what it reads.
        results = iter([Value(self.use(x)) for x in self.run(kernel.body, args + self.parameters)])
        self._prefetch(len(self._wanted))
        for address, operand in zip(targets, kernel.writes, strict=True):
            values = list(itertools.islice(results, operand.size))
            self.store_all(address, values, [operand.kind] * operand.size, _element(operand))

    def define(self) -> None:
        def one_block(line: str, _: list[str]) -> None:
            entries = self.element(
                self.entries, self.emit(f"mul i64 {line}, {self.columns}"), "i32"
            )
            self.counted_loop(0, self.row_count, lambda i, _: self._one_row(entries, i))

        self.counted_loop("%begin", "%end", one_block)
        self.finish(f"void @{ENTRY_POINT}(ptr %arguments, i64 %begin, i64 %end)")


def kernel_ir(kernel: Kernel, exceeds_caches: bool = False) -> str:
    module = Module(kernel.lanes, kernel.is_single)
    for kind in dict.fromkeys((_element(x), x.lanes) for x in kernel.reads if x.shifted):
        _define_reorder(module, *kind)
    _KernelEmitter(module, kernel, exceeds_caches).define()
    return module.text()
