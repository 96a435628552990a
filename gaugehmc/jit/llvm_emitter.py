"""Writes a graph as LLVM IR, with one vector lane for each point.

No instruction has a fast-math flag, so every width and every kernel rounds alike.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gaugehmc.jit.spreading import Spread
from manifolds.tracing.functions import Subroutine
from manifolds.tracing.graph import LIBRARY_FUNCTIONS, Kind, Node, TraceError
from manifolds.tracing.walker import Walker

SCALAR_TYPES = {
    Kind.BOOL: "i1",
    Kind.INT: "i64",
    Kind.REAL: "double",
    Kind.DATA: "ptr",
    Kind.SCRATCH: "ptr",
}
_ON_REALS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_ON_REALS |= {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"}
_ON_INTEGERS = {"add": "add", "sub": "sub", "mul": "mul", "quotient": "sdiv"}
_ON_INTEGERS |= {"lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq", "ne": "icmp ne"}
_ON_INTEGERS |= {"and": "and", "or": "or", "xor": "xor", "shl": "shl", "shr": "ashr"}
_MAX_STACK_BYTES = 6 * 2**20  # of the 8 MiB that a thread usually has
_WIDEST_VECTOR_BYTES = 64
_INTRINSICS = ("fma", "sqrt", "fabs", "floor", "rint")


@dataclass
class Value:
    """A register or constant. One that is the same in every lane also has a scalar form."""

    vector: str
    scalar: str = ""


@dataclass
class Stored:
    """A vector in memory that does not change, loaded only where it is used to spare registers."""

    pointer: str
    index: int
    kind: Kind
    element: str = ""
    """The type of its numbers, if that is not the one that the kernel computes in."""
    register: str = ""
    loaded_in: str = ""


class Module:
    """The functions of one kernel, and the declarations that they need."""

    def __init__(self, lanes: int, is_single: bool = False) -> None:
        self.lanes = self.widest = lanes
        self.is_single = is_single
        self.types = SCALAR_TYPES | ({Kind.REAL: "float"} if is_single else {})
        self.stack_bytes = 0
        self.definitions: list[str] = []
        self.declarations: dict[str, None] = {}
        self.subroutines: dict[Subroutine, str] = {}

    def define(self, subroutine: Subroutine) -> str:
        """The name of `void f(ptr inputs, ptr outputs, ptr data…)`."""
        if subroutine not in self.subroutines:
            name = self.subroutines[subroutine] = f"@subroutine{len(self.subroutines)}"
            emitter = Emitter(self)
            data = [f"%data{i}" for i in range(len(subroutine.data))]
            args: list[Any] = [Stored("%in", i, n.kind) for i, n in enumerate(subroutine.inputs)]
            results = emitter.run(subroutine, args + [Value(pointer, pointer) for pointer in data])
            emitter.store_all("%out", results, [node.kind for node in subroutine.outputs])
            parameters = ", ".join(f"ptr {pointer}" for pointer in ["%in", "%out", *data])
            emitter.finish(f"internal void {name}({parameters})")
        return self.subroutines[subroutine]

    def text(self) -> str:
        # Without this width, x86 splits 512-bit vectors in two. Tuning for a named processor adds
        # a scheduling pass that doubles the compile time of a large kernel, and gains nothing.
        width = f'"min-legal-vector-width"="{64 * self.widest}"'
        attributes = f'nounwind noinline {width} "tune-cpu"="generic"'
        return "\n".join(
            [*self.declarations, *self.definitions, f"attributes #0 = {{ {attributes} }}"]
        )


class Emitter(Walker):
    """The body of one function."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.lanes, self.real = module.lanes, module.types[Kind.REAL]
        self.allocations: list[str] = []
        self.lines: list[str] = []
        self.block = "entry"
        self._numbers = itertools.count()

    @property
    def alignment(self) -> int:
        return (4 if self.module.is_single else 8) * self.lanes

    @property
    def reals(self) -> str:
        return self.type(Kind.REAL)

    def type(self, kind: Kind, varying: bool = True) -> str:
        scalar = self.module.types[kind]
        return f"<{self.lanes} x {scalar}>" if varying and kind <= Kind.REAL else scalar

    def converted(self, value: str, given: str, wanted: str) -> str:
        """Between float and double, or vectors of them."""
        if given == wanted:
            return value
        return self.emit(
            f"{'fpext' if 'float' in given else 'fptrunc'} {given} {value} to {wanted}"
        )

    def emit(self, instruction: str) -> str:
        register = f"%v{next(self._numbers)}"
        self.lines.append(f"{register} = {instruction}")
        return register

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def enter(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def finish(self, signature: str) -> None:
        lines = [f"define {signature} #0 {{", "entry:", *self.allocations, *self.lines]
        self.module.definitions.append("\n".join([*lines, "ret void", "}"]))

    def run(self, subroutine: Subroutine, args: Sequence[Any]) -> list[Any]:
        return self.walk(subroutine.outputs, dict(zip(subroutine.arguments, args, strict=True)))

    def allocate(self, vectors: int) -> str:
        self.module.stack_bytes += vectors * self.alignment
        if self.module.stack_bytes > _MAX_STACK_BYTES:
            raise TraceError(
                f"scratch memory is limited to {_MAX_STACK_BYTES // self.alignment} numbers in all"
            )
        pointer = f"%m{next(self._numbers)}"
        # Aligned for the widest vector, since a `spread` may take it as such.
        alignment = max(self.alignment, _WIDEST_VECTOR_BYTES)
        self.allocations.append(f"{pointer} = alloca [{vectors} x {self.reals}], align {alignment}")
        return pointer

    def element(self, pointer: str, index: Any, of: str = "") -> str:
        return self.emit(f"getelementptr {of or self.reals}, ptr {pointer}, i64 {index}")

    def _in_memory(self, pointer: str, index: Any, kind: Kind, element: str) -> tuple[str, str]:
        """The type of a stored vector, and the words that say where it is."""
        vector = f"<{self.lanes} x {element}>" if element else self.type(kind)
        alignment = (4 if element == "float" else 8) * self.lanes if element else self.alignment
        address = self.element(pointer, index, vector if element else "")
        return vector, f"ptr {address}, align {min(alignment, _WIDEST_VECTOR_BYTES)}"

    def load(self, pointer: str, index: Any, kind: Kind, element: str = "") -> str:
        vector, place = self._in_memory(pointer, index, kind, element)
        return self.converted(self.emit(f"load {vector}, {place}"), vector, self.type(kind))

    def store_all(
        self, pointer: str, values: Sequence[Any], kinds: Sequence[Kind], element: str = ""
    ) -> None:
        for i, (value, kind) in enumerate(zip(values, kinds, strict=True)):
            vector, place = self._in_memory(pointer, i, kind, element)
            stored = self.converted(self.use(value), self.type(kind), vector)
            self.lines.append(f"store {vector} {stored}, {place}")

    def use(self, value: Value | Stored, varying: bool = True) -> str:
        if isinstance(value, Value):
            return value.vector if varying else value.scalar
        if value.loaded_in != self.block:
            value.register = self.load(value.pointer, value.index, value.kind, value.element)
            value.loaded_in = self.block
        return value.register

    def uniform(self, scalar: str, kind: Kind) -> Value:
        if kind > Kind.REAL:
            return Value(scalar, scalar)
        vector = self.type(kind)
        first = self.emit(
            f"insertelement {vector} poison, {self.type(kind, False)} {scalar}, i32 0"
        )
        mask = f"<{self.lanes} x i32> zeroinitializer"
        return Value(self.emit(f"shufflevector {vector} {first}, {vector} poison, {mask}"), scalar)

    def call(self, result: str, name: str, *args: tuple[str, str]) -> str:
        """The instruction that calls an outside function on (type, value) pairs."""
        self.module.declarations[f"declare {result} @{name}({', '.join(t for t, _ in args)})"] = (
            None
        )
        return f"call {result} @{name}({', '.join(map(' '.join, args))})"

    def on_constant(self, node: Node) -> Value:
        is_real = node.kind is Kind.REAL
        number = np.float32(node.attr) if self.module.is_single else node.attr
        text = "0x" + struct.pack(">d", number).hex() if is_real else str(node.attr).lower()
        return Value(f"splat ({self.type(node.kind, False)} {text})", text)

    def primitive(self, node: Node, *args: Any) -> Value:
        operands = [
            (self.type(arg.kind, node.varying), self.use(value, node.varying))
            for arg, value in zip(node.args, args, strict=True)
        ]
        if node.op in LIBRARY_FUNCTIONS and node.varying:
            return Value(self._lane_by_lane(node.op, operands))
        register = self.emit(self._instruction(node, operands))
        return Value(register) if node.varying else self.uniform(register, node.kind)

    def _instruction(self, node: Node, operands: Sequence[tuple[str, str]]) -> str:
        op, result, given = node.op, self.type(node.kind, node.varying), node.args[0].kind
        first = " ".join(operands[0])
        width = f"v{self.lanes}" if node.varying else ""
        if op in LIBRARY_FUNCTIONS:
            return self.call(result, op, *operands)
        if op in _INTRINSICS:
            bits = 32 if self.module.is_single else 64
            return self.call(result, f"llvm.{op}.{width}f{bits}", *operands)
        if op == "select":
            return "select " + ", ".join(map(" ".join, operands))
        if op == "neg":
            zero = "zeroinitializer"
            return (
                f"fneg {first}" if given is Kind.REAL else f"sub {result} {zero}, {operands[0][1]}"
            )
        if op == "to_int" and node.attr == "exact":  # saturating would go lane by lane
            return f"fptosi {first} to {result}"
        if op == "to_int" and given is Kind.REAL:
            return self.call(result, f"llvm.fptosi.sat.{width}i64.{width}f64", *operands)
        if op == "to_int":
            return f"zext {first} to {result}"
        if op == "to_real":
            return f"{'uitofp' if given is Kind.BOOL else 'sitofp'} {first} to {result}"
        if op in ("to_bits", "from_bits"):
            return f"bitcast {first} to {result}"
        return (
            f"{(_ON_REALS if given is Kind.REAL else _ON_INTEGERS)[op]} {first}, {operands[1][1]}"
        )

    def _lane_by_lane(self, name: str, operands: Sequence[tuple[str, str]]) -> str:
        result = "poison"
        for lane in range(self.lanes):
            args = [self.emit(f"extractelement {t} {x}, i32 {lane}") for t, x in operands]
            value = self.emit(self.call("double", name, *(("double", arg) for arg in args)))
            result = self.emit(f"insertelement {self.reals} {result}, double {value}, i32 {lane}")
        return result

    def on_scratch(self, node: Node) -> Value:
        return self.uniform(self.allocate(node.attr), node.kind)

    def on_stored(self, node: Node, *values: Any) -> Value:
        """Numbers that lie side by side in a field are read where they are."""
        first = values[0]
        if isinstance(first, Stored) and first.element in ("", self.real):
            places = [(x.pointer, x.index) if isinstance(x, Stored) else None for x in values]
            if places == [(first.pointer, first.index + i) for i in range(len(values))]:
                return self.uniform(self.element(first.pointer, first.index), node.kind)
        pointer = self.allocate(len(values))
        self.store_all(pointer, values, [Kind.REAL] * len(values))
        return self.uniform(pointer, node.kind)

    def _addresses(self, pointer: str, index: Any, offset: int, private: bool) -> list[str]:
        """Where each lane finds its own entry, in data or in memory that is private to it.

        Within a `spread`, the lanes of one copy find their private entries together.
        """
        together = self.module.lanes if private and self.lanes > self.module.lanes else 1
        addresses = []
        for lane in range(0, self.lanes, together):
            i = self.emit(f"extractelement {self.type(Kind.INT)} {self.use(index)}, i32 {lane}")
            start = self.element(pointer, i, "" if private else self.real)
            step = offset * self.lanes + lane if private else offset
            addresses.append(self.element(start, step, self.real))
        return addresses

    def _shuffle(self, kind: Kind, size: int, a: str, b: str, order: Iterable[int]) -> str:
        """The entries in `order` of two vectors of this size, taken as one."""
        given, picks = f"<{size} x {SCALAR_TYPES[kind]}>", [f"i32 {i}" for i in order]
        mask = f"<{len(picks)} x i32> <{', '.join(picks)}>"
        return self.emit(f"shufflevector {given} {a}, {given} {b}, {mask}")

    def gather(self, addresses: Sequence[str]) -> str:
        """One vector from equal pieces."""
        size = self.lanes // len(addresses)
        if size == 1:
            result = "poison"
            for lane, address in enumerate(addresses):
                number = f"{self.real} {self.emit(f'load {self.real}, ptr {address}')}"
                result = self.emit(f"insertelement {self.reals} {result}, {number}, i32 {lane}")
            return result
        pieces = [self.emit(f"load <{size} x double>, ptr {x}, align 8") for x in addresses]
        while len(pieces) > 1:
            pairs = zip(pieces[::2], pieces[1::2], strict=True)
            pieces = [self._shuffle(Kind.REAL, size, a, b, range(2 * size)) for a, b in pairs]
            size *= 2
        return pieces[0]

    def _scatter(self, vector: str, addresses: Sequence[str]) -> None:
        size = self.lanes // len(addresses)
        for i, address in enumerate(addresses):
            lanes = range(i * size, (i + 1) * size)
            piece = self._shuffle(Kind.REAL, self.lanes, vector, "poison", lanes)
            self.lines.append(f"store <{size} x {self.real}> {piece}, ptr {address}, align 4")

    def _in_data(self, node: Node, data: Value, index: Value) -> str:
        return self.element(self.element(data.scalar, index.scalar, "double"), node.attr, "double")

    def on_read(self, node: Node, memory: Value, index: Any) -> Value:
        private = node.args[0].kind is Kind.SCRATCH
        if node.args[1].varying:
            return Value(self.gather(self._addresses(memory.scalar, index, node.attr, private)))
        if private:
            return Value(self.load(self.element(memory.scalar, index.scalar), node.attr, node.kind))
        number = self.emit(f"load double, ptr {self._in_data(node, memory, index)}")
        return self.uniform(number, node.kind)

    def on_read_each(self, node: Node, data: Value, index: Value, copy: Value) -> Value:
        copies, address = self.lanes // self.module.lanes, self._in_data(node, data, index)
        numbers = self.emit(f"load <{copies} x double>, ptr {address}, align 8")
        return Value(self._shuffle(Kind.REAL, copies, numbers, "poison", self._copy_of_each_lane()))

    def on_write(self, node: Node, memory: Value, index: Any, *values: Any) -> Value:
        if not node.args[1].varying:
            start = self.element(memory.scalar, index.scalar)
            self.store_all(start, values, [Kind.REAL] * len(values))
            return memory
        for offset, value in enumerate(values):
            self._scatter(self.use(value), self._addresses(memory.scalar, index, offset, True))
        return memory

    def _copy_of_each_lane(self) -> list[int]:
        return [lane // self.module.lanes for lane in range(self.lanes)]

    def on_spread(self, node: Node, memory: Value, *captured: Any) -> Value:
        region: Spread = node.attr
        narrow, vectors = self.lanes, list(map(self.use, captured))
        self.lanes = self.module.widest = narrow * region.copies
        copy = Value(f"<{', '.join(f'i64 {k}' for k in self._copy_of_each_lane())}>")
        values = {region.copy: copy, region.memory: memory}
        for outer, value, vector in zip(region.captured, captured, vectors, strict=True):
            if outer.op == "constant":
                values[outer] = value
            elif outer.varying:
                order = [*range(narrow)] * region.copies
                values[outer] = Value(self._shuffle(outer.kind, narrow, vector, "poison", order))
            else:
                values[outer] = self.uniform(value.scalar, outer.kind)
        self.walk([region.result], values)
        self.lanes = narrow
        return memory

    def on_call(self, node: Node, *args: Any) -> list[Stored]:
        callee: Subroutine = node.attr
        count = len(callee.inputs)
        inputs, outputs = self.allocate(count), self.allocate(len(callee.outputs))
        self.store_all(inputs, args[:count], [arg.kind for arg in callee.inputs])
        pointers = [inputs, outputs, *(data.scalar for data in args[count:])]
        passed = ", ".join(f"ptr {pointer}" for pointer in pointers)
        self.lines.append(f"call void {self.module.define(callee)}({passed})")
        return [Stored(outputs, i, result.kind) for i, result in enumerate(callee.outputs)]

    def counted_loop(
        self,
        start: Any,
        stop: Any,
        body: Callable[[str, list[str]], Sequence[str] | None],
        initial: Sequence[tuple[str, str]] = (),
        masked: bool = False,
    ) -> list[str]:
        """`carried = body(i, carried)` for start ≤ i < stop, from (type, value) pairs."""
        before, head, inside, after = self.block, self.label(), self.label(), self.label()
        self.lines.append(f"br label %{head}")
        self.enter(head)
        phis = len(self.lines)
        pairs = [("i64", start), *initial]
        index, *carried = [self.emit("phi") for _ in pairs]
        goes_on = self.emit(f"icmp slt i64 {index}, {stop}")
        if masked:
            mask = (self.type(Kind.BOOL), carried[0])
            some = self.emit(self.call("i1", f"llvm.vector.reduce.or.v{self.lanes}i1", mask))
            goes_on = self.emit(f"and i1 {goes_on}, {some}")
        self.lines.append(f"br i1 {goes_on}, label %{inside}, label %{after}")
        self.enter(inside)
        updates = body(index, carried) or ()
        updates = [self.emit(f"add i64 {index}, 1"), *updates]
        for line, ((kind, first), update) in enumerate(zip(pairs, updates, strict=True), phis):
            self.lines[line] += f" {kind} [{first}, %{before}], [{update}, %{self.block}]"
        self.lines.append(f"br label %{head}")
        self.enter(after)
        return carried

    def loop(self, node: Node, count: Any, initial: Sequence[Any], body: Callable[..., Any]) -> Any:
        def turn(index: str, carried: list[str]) -> list[str]:
            updates = body(self.uniform(index, Kind.INT), [Value(x, x) for x in carried])
            return [self.use(update) for update in updates]

        types = [self.type(carried.kind) for carried in node.attr.carried]
        pairs = list(zip(types, map(self.use, initial), strict=True))
        return [
            Value(x, x) for x in self.counted_loop(0, count.scalar, turn, pairs, node.attr.masked)
        ]
