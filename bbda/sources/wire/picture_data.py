"""Tells whether a file holds a picture and nothing else, so that it may be sent as it is.

Only the parts that are known to describe pixels pass. Any other part, wherever it stands, may say
who took the picture, and where.
"""

import re

from bbda.images.formats import PNG_MAGIC

_PNG_FIXED_LENGTHS = {b"IHDR": 13, b"pHYs": 9, b"IEND": 0}
_PNG_BIT_DEPTH_AT = 24
# Frames (baseline, extended, progressive), Huffman and quantisation tables, and restart intervals.
_JPEG_TABLES = frozenset([0xC0, 0xC1, 0xC2, 0xC4, 0xDB, 0xDD])
_JPEG_SCAN = 0xDA
_JFIF_WITHOUT_THUMBNAIL = b"\xff\xe0\x00\x10JFIF\x00"
_END_OF_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7]")


def is_only_picture(data: bytes) -> bool:
    """Whether `data` is an 8-bit PNG or a JPEG with no part but its pixels and their size."""
    if data.startswith(PNG_MAGIC):
        return data[_PNG_BIT_DEPTH_AT : _PNG_BIT_DEPTH_AT + 1] == b"\x08" and _is_bare_png(data)
    return data.startswith(b"\xff\xd8") and _is_bare_jpeg(data)


def _is_bare_png(data: bytes) -> bool:
    at, kind = len(PNG_MAGIC), b""
    while at < len(data) and kind != b"IEND":
        length, kind = int.from_bytes(data[at : at + 4]), data[at + 4 : at + 8]
        if kind != b"IDAT" and _PNG_FIXED_LENGTHS.get(kind) != length:
            return False
        at += length + 12  # with the length, the kind and the checksum
    return kind == b"IEND" and at == len(data)


def _is_bare_jpeg(data: bytes) -> bool:
    at = 2
    while at + 4 <= len(data) and data[at] == 0xFF:
        marker = data[at + 1]
        is_known = marker in _JPEG_TABLES or marker == _JPEG_SCAN
        if not (is_known or data.startswith(_JFIF_WITHOUT_THUMBNAIL, at)):
            return False
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
        if marker == _JPEG_SCAN:
            end = _END_OF_SCAN.search(data, at)
            at = end.start() if end else len(data)
    return data[at:] == b"\xff\xd9"
