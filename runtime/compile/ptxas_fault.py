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

# Instructions have 16 bytes, with these opcodes in the low 12 bits, on every supported device.
_SAVE, _BRANCH, _COMPARE, _UNPACK = 0x803, 0x947, 0x20C, 0x804  # P2R, BRA, ISETP, R2P
_EXECUTABLE = 0x4  # a section's flag


class _Instruction(int):
    """Sets of predicates are masks, without the bit of the one that is always true."""

    def field(self, start: int, width: int) -> int:
        return self >> start & (1 << width) - 1

    @property
    def opcode(self) -> int:
        return self.field(0, 12)

    @property
    def conditions(self) -> int:
        """A branch can test a second predicate, besides the one that guards it."""
        return (1 << self.field(12, 3) | 1 << self.field(87, 3)) & 0x7F

    def saves(self) -> tuple[int, int]:
        """A register, and the predicates that go into it."""
        return self.field(16, 8), self.field(32, 7) if self.opcode == _SAVE else 0

    def restores(self) -> tuple[int, int]:
        """A register, and the predicates that are set from it."""
        masks = {_COMPARE: 1 << self.field(81, 3), _UNPACK: self.field(32, 7)}
        return self.field(24, 8), masks.get(self.opcode, 0)

    def skips(self, arch: int) -> int | None:
        """How many instructions a branch jumps over; None if it goes backwards."""
        words = self.field(34, 47) << 8 | self.field(16, 8) if arch >= 90 else self.field(34, 47)
        return None if self.field(81, 1) else words // 4


def may_be_miscompiled(cubin: bytes, arch: int) -> bool:
    """Whether a branch's predicate is saved before it, and restored on one side only. That is
    harmless if the other side does not need the old value, which this does not work out."""
    for code in _code_sections(cubin):
        for (*before, branch), after in pairwise(_runs(code)):
            saved = [pair for each in before if (pair := each.saves())[1] & branch.conditions]
            for each in after[: branch.skips(arch)] if saved else ():
                source, restored = each.restores()
                if any(slot == source and mask & restored for slot, mask in saved):
                    return True
    return False


def _runs(code: bytes) -> Iterator[list[_Instruction]]:
    """The instructions, cut after each branch."""
    run: list[_Instruction] = []
    for start in range(0, len(code), 16):
        run.append(_Instruction.from_bytes(code[start : start + 16], "little"))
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
