"""Reads the sections of a 64-bit little-endian ELF file."""

import struct
from typing import Any, NamedTuple

SIGNATURE = b"\x7fELF"


class Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def sections_of(elf: Any) -> list[Section]:
    (table,), (count,) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<H", elf, 60)
    headers = struct.iter_unpack("<IIQQQQIIQQ", elf[table : table + 64 * count])
    return [Section(*header) for header in headers]


def section_named(elf: Any, name: str) -> Section | None:
    sections, wanted = sections_of(elf), name.encode() + b"\0"
    names = sections[struct.unpack_from("<H", elf, 62)[0]].offset
    return next((x for x in sections if elf[names + x.name :][: len(wanted)] == wanted), None)
