"""LIME, the container of ILDG and SciDAC: typed records, each padded to a multiple of 8 bytes."""

from __future__ import annotations

import re
import struct
from dataclasses import dataclass

from gaugehmc.errors import InputError
from gaugehmc.parallel.files import SharedFile
from gaugehmc.storage.formats.protocol import Source, check_size

MAGIC = bytes.fromhex("456789ab")
BEGINS, ENDS = 0x8000, 0x4000
"""The flags of the first and the last record of a message."""

_HEADER = struct.Struct(">4sHHQ128s")
_MOST_RECORDS = 10_000
_MOST_TEXT = 1 << 18


@dataclass(frozen=True)
class Record:
    kind: str
    offset: int
    size: int


class Records:
    """Those of a whole file. Messages are ignored, since writers disagree about their flags."""

    def __init__(self, source: Source) -> None:
        self._file = source.file
        self.all: list[Record] = []
        offset = 0
        while offset < source.size:
            if len(self.all) == _MOST_RECORDS:
                raise InputError(f"it has over {_MOST_RECORDS} LIME records")
            self._file.seek(offset)
            header = self._file.read(_HEADER.size)
            if not MAGIC.startswith(header[:4]):
                raise InputError(f"it is corrupt or too long: no LIME record at byte {offset}")
            check_size(len(header), _HEADER.size, f"the record header at byte {offset}")
            *_, size, name = _HEADER.unpack(header)
            kind = name.partition(b"\0")[0].decode("ascii", "replace").strip().lower()
            offset += _HEADER.size
            check_size(min(source.size - offset, size), size, f"the record {kind[:40]!r}")
            self.all.append(Record(kind, offset, size))
            offset += size + -size % 8

    def text(self, kind: str) -> str:
        """Of the first such record, without XML comments. Empty if there is none."""
        record = next((record for record in self.all if record.kind == kind), None)
        if record is None:
            return ""
        self._file.seek(record.offset)
        text = self._file.read(min(record.size, _MOST_TEXT)).decode("utf-8", "replace")
        return re.sub(r"(?s)<!--.*?(?:-->|\Z)", "", text).replace("\0", " ").strip()


def elements(xml: str, tag: str) -> list[str]:
    """The text after each opening tag. An XML parser would refuse many files that are in use."""
    found = re.findall(rf"(?i)<(?:\w+:)?{tag}(?:\s[^<>]*)?>([^<]*)", xml)
    return [text.strip() for text in found]


def element(xml: str, tag: str) -> str:
    return next(iter(elements(xml, tag)), "")


def write_header(file: SharedFile, kind: str, size: int, flags: int = 0) -> None:
    file.write(bytes(-file.tell() % 8) + _HEADER.pack(MAGIC, 1, flags, size, kind.encode()))


def write_text(file: SharedFile, kind: str, text: str, flags: int = 0) -> None:
    data = text.encode()
    write_header(file, kind, len(data), flags)
    file.write(data + bytes(-len(data) % 8))
