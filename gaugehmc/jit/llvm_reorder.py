"""The LLVM routine that fetches a neighbour whose lanes are out of place."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from gaugehmc.jit.kernel import Operand
from gaugehmc.jit.layout import HALO
from gaugehmc.jit.llvm_emitter import SCALAR_TYPES, Emitter, Module


def element_type(operand: Operand) -> str:
    return "float" if operand.dtype == np.float32 else SCALAR_TYPES[operand.kind]


def reorder_name(operand: Operand) -> str:
    return f"@reorder.{element_type(operand)}.{operand.lanes}"


def block_address(
    out: Emitter, operand: Operand, slot: str, field: str, stride: str, halo: str | None
) -> str:
    """Of an element's first vector in the block of a slot. `field` is that in block 0."""
    vector, shift = f"<{operand.lanes} x {element_type(operand)}>", operand.lanes.bit_length() - 1
    block = out.emit(f"lshr i64 {slot}, {shift}")
    own = out.element(field, out.emit(f"mul i64 {block}, {stride}"), vector)
    if halo is None:
        return own
    remote = out.element(halo, out.emit(f"sub i64 {block}, {HALO >> shift}"), vector)
    return out.emit(
        f"select i1 {out.emit(f'icmp sge i64 {slot}, {HALO}')}, ptr {remote}, ptr {own}"
    )


def define_reorder(module: Module, operand: Operand, has_halo: bool) -> None:
    """It copies into a buffer: by a constant shuffle, by a permutation, or lane by lane."""
    out, lanes = Emitter(module), module.lanes
    element, source_lanes = element_type(operand), operand.lanes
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
        return block_address(out, operand, slot, "%field", "%stride", "%halo" if has_halo else None)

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

    def permute_if_in_one_block() -> None:
        """LLVM makes one instruction of this pattern, where the processor has it."""
        indices, splat = f"<{lanes} x i32>", f"splat (i32 {lanes - 1})"
        row, first = out.emit(f"load {indices}, ptr {slots}, align 4"), load_index(out, slots, 0)
        least, most = (
            out.emit(out.call("i32", f"llvm.vector.reduce.{op}.v{lanes}i32", (indices, row)))
            for op in ("and", "or")
        )
        differing = out.emit(f"xor i32 {least}, {most}")
        order, block = out.emit(f"and {indices} {row}, {splat}"), block_of(first)
        is_one = out.emit(f"icmp ult i32 {differing}, {lanes}")
        out.lines.append(f"br i1 {is_one}, label %permute, label %scattered")
        out.enter("permute")

        def permuted(i: str) -> str:
            loaded, result = (
                out.emit(f"load {vector}, ptr {vector_at(block, i)}, align 4"),
                "poison",
            )
            for lane in range(lanes):
                which = out.emit(f"extractelement {indices} {order}, i32 {lane}")
                number = out.emit(f"extractelement {vector} {loaded}, i32 {which}")
                result = out.emit(
                    f"insertelement {vector} {result}, {element} {number}, i32 {lane}"
                )
            return result

        copy_each(permuted)
        out.enter("scattered")

    source, swaps = block_of("%entry.slot"), range(1, lanes if source_lanes == lanes else 0)
    pattern = out.emit(f"and i64 %entry.slot, {lanes - 1 - 2**63}")
    cases = " ".join(f"i64 {swap}, label %swap{swap}" for swap in swaps)
    out.lines.append(f"switch i64 {pattern}, label %gather [{cases}]")
    for swap in swaps:
        out.enter(f"swap{swap}")
        copy_each(functools.partial(exchanged, swap))
    out.enter("gather")
    slots = out.element("%irregular", out.emit("xor i64 %entry.slot, -1"), f"[{lanes} x i32]")
    if source_lanes == lanes:
        permute_if_in_one_block()
    starts = []
    for lane in range(lanes):
        slot = load_index(out, slots, lane)
        within = out.emit(f"and i64 {slot}, {source_lanes - 1}")
        starts.append(out.element(block_of(slot), within, element))
    copy_each(gathered)
    out.enter("done")
    out.finish(
        f"internal void {reorder_name(operand)}(ptr %buffer, ptr %field, i64 %stride, "
        "i64 %size, i64 %entry.slot, ptr %irregular, ptr %halo)"
    )


def load_index(out: Emitter, table: str, index: Any) -> str:
    entry = out.emit(f"load i32, ptr {out.element(table, index, 'i32')}")
    return out.emit(f"sext i32 {entry} to i64")
