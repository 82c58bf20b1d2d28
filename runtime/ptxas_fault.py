"""Finds, in machine code, a fault of the assembler in NVRTC before 13.3.

With all seven predicate registers in use, the assembler borrows one for a single instruction and
restores it afterwards. If that instruction is a branch, only one side gets the restore:

    P2R      R14, P0      // save P0
    ISETP.NE P0, R10, RZ  // the branch's own condition
    @P0 BRA  target       // the target goes on with the wrong P0
    ISETP.NE P0, R14, RZ  // restore P0

No option turns this off, and the source cannot tell whether it will happen.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

FIXED_IN = (13, 3)

# Makes each `if` test a predicate that was set just before it, which needs no borrowed register.
# The assembler can neither fold nor share a look at the clock, whose upper half never gets so far.
FRESH_CONDITIONS = """\
__device__ __forceinline__ bool fresh(bool condition) {
  unsigned time;
  asm volatile("mov.u32 %0, %%clock_hi;" : "=r"(time));
  return condition & (time != ~0u);
}
#define if(...) if (fresh(__VA_ARGS__))
#line 1
"""

# Instructions have 16 bytes, with these opcodes in the low 12 bits, on every card that we support.
_SAVE, _BRANCH, _RESTORES = 0x803, 0x947, (0x20C, 0x804)  # P2R, BRA, (ISETP, R2P)
_EXECUTABLE = 0x4  # a section's flag


class _Instruction(NamedTuple):
    opcode: int
    target: int
    source: int
    immediate: int
    conditions: int
    """As a mask, the predicate that guards it and the second one that a branch can test."""

    @classmethod
    def decode(cls, low: int, high: int) -> _Instruction:
        conditions = (1 << (low >> 12 & 7) | 1 << (high >> 23 & 7)) & 0x7F
        return cls(low & 0xFFF, low >> 16 & 0xFF, low >> 24 & 0xFF, low >> 32, conditions)


def may_be_miscompiled(cubin: bytes) -> bool:
    """Whether a branch's predicate is saved before it and restored after it. That is harmless if
    the target does not need the old value, which this does not work out."""
    for code in _code_sections(cubin):
        for (*before, branch), after in pairwise(_runs(code)):
            saves = (each for each in before if each.opcode == _SAVE)
            slots = {save.target for save in saves if save.immediate & branch.conditions}
            if any(each.opcode in _RESTORES and each.source in slots for each in after):
                return True
    return False


def _runs(code: bytes) -> Iterator[list[_Instruction]]:
    """The instructions, cut after each branch."""
    run: list[_Instruction] = []
    for words in struct.iter_unpack("<QQ", code):
        run.append(_Instruction.decode(*words))
        if run[-1].opcode == _BRANCH:
            yield run
            run = []
    yield run


def _code_sections(elf: bytes) -> Iterator[bytes]:
    table, entry_size, entries = struct.unpack_from("<Q10xHH", elf, 0x28)
    for entry in range(table, table + entry_size * entries, entry_size):
        flags, offset, size = struct.unpack_from("<8xQ8xQQ", elf, entry)
        if flags & _EXECUTABLE:
            yield elf[offset : offset + size]
