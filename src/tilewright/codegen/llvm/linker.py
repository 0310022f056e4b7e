"""Links ELF objects into one position-independent image, which loads without LLVM or a linker.

Kernels have only code and constants, and call nothing but the C library, so few relocations occur.
"""

import struct
from collections.abc import Callable

from tilewright.runtime.elf import sections_of
from tilewright.runtime.program import Image

_ALLOCATED, _SYMBOL_TABLE, _RELOCATIONS = 2, 2, 4
# Each jumps through the eight bytes after it, which the loader fills with a function's address.
_STUBS = {"x86_64": bytes.fromhex("ff2502000000cccc"), "aarch64": bytes.fromhex("5000005800021fd6")}
STUB_BYTES = 16


def _low_bits(shift: int) -> Callable[[int, int, int], int]:
    return lambda word, target, place: word | (target & 0xFFF) >> shift << 10


def _page(word: int, target: int, place: int) -> int:
    pages = (target >> 12) - (place >> 12)
    return word | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


# From relocation type to the new 32-bit word, given the old one and two offsets in the image.
_PATCHES: dict[int, Callable[[int, int, int], int]] = {
    # x86-64: PC32 and PLT32. AArch64: PREL32.
    **dict.fromkeys((2, 4, 261), lambda word, target, place: (target - place) & 0xFFFFFFFF),
    # AArch64: JUMP26 and CALL26, ADR_PREL_PG_HI21, and the LO12 forms of ADD and of loads.
    **dict.fromkeys(
        (282, 283), lambda word, target, place: word | (target - place) >> 2 & 0x3FFFFFF
    ),
    275: _page,
    **{kind: _low_bits(n) for kind, n in {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}.items()},
}


class Linker:
    def __init__(self, machine: str) -> None:
        self._stub = _STUBS[machine]
        self._code = bytearray()
        self._imports: dict[str, int] = {}

    def image(self) -> Image:
        return Image(bytes(self._code), dict(self._imports))

    def add(self, elf: bytes) -> dict[str, int]:
        """Appends an object file, and returns where its symbols now are."""
        sections = sections_of(elf)
        contents = [elf[section.offset : section.offset + section.size] for section in sections]
        placed = {
            number: self._append(contents[number], max(section.alignment, 64))
            for number, section in enumerate(sections)
            if section.flags & _ALLOCATED
        }
        symbols = next(k for k, section in enumerate(sections) if section.kind == _SYMBOL_TABLE)
        strings, names, offsets = contents[sections[symbols].link], [], []
        for start, _, _, home, value, _ in struct.iter_unpack("<IBBHQQ", contents[symbols]):
            name = strings[start : strings.index(0, start)].decode()
            names.append(name)
            offsets.append(self._import(name) if name and not home else placed.get(home, 0) + value)
        for section, entries in zip(sections, contents, strict=True):
            if section.kind == _RELOCATIONS and section.info in placed:
                for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", entries):
                    place = placed[section.info] + offset
                    (word,) = struct.unpack_from("<I", self._code, place)
                    patched = _PATCHES[kind](word, offsets[symbol] + addend, place)
                    struct.pack_into("<I", self._code, place, patched)
        return dict(zip(names, offsets, strict=True))

    def _append(self, data: bytes, alignment: int) -> int:
        self._code += bytes(-len(self._code) % alignment)
        start = len(self._code)
        self._code += data
        return start

    def _import(self, name: str) -> int:
        if name not in self._imports:
            self._imports[name] = self._append(self._stub + bytes(8), 16) + len(self._stub)
        return self._imports[name] - len(self._stub)
