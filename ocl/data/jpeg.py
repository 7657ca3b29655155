"""Decoding part of a JPEG, where that cannot hide any damage.

libjpeg is given a smaller file that holds the part. Huffman codes can be entered only at the start and after a restart
marker, so any file can lose its lower rows, and one with a grid of markers can lose what is above and beside too.
"""

import struct
from typing import NamedTuple

import numpy as np
import simplejpeg
from jaxtyping import Int, UInt8

from ocl.data.decode import open_image, orientation_of, room_for
from ocl.data.rasters import MAX_PIXELS
from ocl.data.transforms import Box

START = b"\xff\xd8\xff"
_FRAMES = (0xC0, 0xC1)  # sequential, with Huffman codes
_TABLES = (0xC4, 0xDB)
_METADATA, _COMMENT = range(0xE0, 0xF0), 0xFE
_SCAN, _INTERVAL, _END = 0xDA, 0xDD, 0xD9
_RESTARTS = bytes(range(0xD0, 0xD8))  # used in turn
# The usual segments, which hold no orientation. Pillow, which is slow to ask, finds no fault in whole ones.
_INERT, _INERT_LENGTH = (b"JFIF\x00", b"ICC_PROFILE\x00"), 16
_ALL_COEFFICIENTS = b"\x00\x3f\x00"
_LONGEST_SCAN = 2**26  # bounds the memory that looking for its end takes


class Part(NamedTuple):
    pixels: UInt8[np.ndarray, "height width 1_or_4"]  # grey or RGBX
    left: int  # in the file's own pixels
    top: int


class _Tiles(NamedTuple):
    """Pieces of the scan that can each be decoded alone."""

    width: int
    height: int
    ends: Int[np.ndarray, "down across"]  # the place in the file of the last byte of each one's closing marker


class PlainJpeg(NamedTuple):
    """A grey or colour file of one scan that runs unbroken to its end marker.

    Within such a scan libjpeg patches over every fault, so what is left out could not have failed.
    """

    contents: bytes
    width: int  # as stored, before any turn
    height: int
    is_grey: bool
    orientation: int
    sides_at: int  # places in the file
    scan_at: int
    tiles: _Tiles | None

    def part(self, box: Box, shrink: int, grey: bool) -> Part | None:
        """At least the box, `shrink` (1, 2, 4 or 8) times smaller. None if the file's tables are unusable."""
        margin = 2 * shrink  # subsampled colour is interpolated from its neighbours
        left, top = max(box[0] - margin, 0), max(box[1] - margin, 0)
        right, bottom = min(box[2] + margin, self.width), min(box[3] + margin, self.height)
        if tiles := self.tiles:
            rows = range(top // tiles.height, -(-bottom // tiles.height))
            columns = range(left // tiles.width, -(-right // tiles.width))
            left, top = columns.start * tiles.width, rows.start * tiles.height
            right, smaller = min(columns.stop * tiles.width, self.width), self._with_only(tiles, rows, columns)
        else:
            left, top, right, smaller = 0, 0, self.width, bytearray(self.contents)
        width, height = right - left, bottom - top
        struct.pack_into(">HH", smaller, self.sides_at, height, width)
        least = {"min_height": -(-height // shrink), "min_width": -(-width // shrink)} if shrink > 1 else {}
        try:
            with room_for(width * height // shrink**2):
                # Not strict, since it warns of codes that are left over.
                pixels = simplejpeg.decode_jpeg(smaller, "GRAY" if grey else "RGBX", strict=False, **least)
        except ValueError:
            return None
        return Part(pixels, left, top)

    def _with_only(self, tiles: _Tiles, rows: range, columns: range) -> bytearray:
        ends = tiles.ends[rows.start : rows.stop, columns.start : columns.stop]
        markers = (_RESTARTS * (ends.size // len(_RESTARTS) + 1))[: ends.size - 1] + bytes([_END])
        renumbered = np.frombuffer(self.contents, np.uint8).copy()
        renumbered[ends.ravel()] = np.frombuffer(markers, np.uint8)
        across, file = tiles.ends.shape[1], renumbered.data
        pieces = [file[: self.scan_at]]
        for first in range(rows.start * across + columns.start, rows.stop * across, across):
            start = tiles.ends.item(first - 1) + 1 if first else self.scan_at
            pieces.append(file[start : tiles.ends.item(first + len(columns) - 1) + 1])
        return bytearray().join(pieces)


def as_plain(contents: bytes) -> PlainJpeg | None:
    """None leaves the file to the ordinary decoder, which reads it or says what is wrong with it."""
    try:
        return _parse(contents)
    except Exception:  # headers fail in many ways, in Pillow and libjpeg too
        return None


def _parse(contents: bytes) -> PlainJpeg | None:
    at, frame, interval, has_metadata = 2, 0, 0, False
    while True:
        lead, marker, length = struct.unpack_from(">BBH", contents, at)
        if lead != 0xFF or length < 2:
            return None
        if marker == _SCAN:
            break
        if marker in _FRAMES:
            frame = at
        elif marker == _INTERVAL:
            (interval,) = struct.unpack_from(">H", contents, at + 4)
        elif marker in _METADATA:
            has_metadata |= length < _INERT_LENGTH or not contents.startswith(_INERT, at + 4)
        elif marker not in (*_TABLES, _COMMENT):
            return None
        at += 2 + length
    depth, height, width, components = struct.unpack_from(">BHHB", contents, frame + 4)
    scan = at + 2 + length
    is_whole_scan = contents[at + 4] == components and contents.endswith(_ALL_COEFFICIENTS, 0, scan)
    if not (frame and depth == 8 and components in (1, 3) and width * height <= MAX_PIXELS and is_whole_scan):
        return None
    if (ends := _markers(contents, scan)) is None:
        return None
    simplejpeg.decode_jpeg_header(contents, strict=True)
    orientation = orientation_of(open_image(contents)) if has_metadata else 1
    sampling = contents[frame + 11 : frame + 20 : 3] if components == 3 else b"\x11"
    tiles = _tiles(width, height, sampling, interval, ends) if interval else None
    return PlainJpeg(contents, width, height, components == 1, orientation, frame + 5, scan, tiles)


def _markers(contents: bytes, scan: int) -> Int[np.ndarray, " markers"] | None:
    """The places of the restart markers' codes and the end marker's, unless another marker comes first."""
    file = np.frombuffer(contents, np.uint8)[: scan + _LONGEST_SCAN]
    places = (file[scan:-1] == 0xFF).nonzero()[0] + (scan + 1)
    places = places[file[places].nonzero()]  # 0xFF 0x00 is data
    rest = file[places].tobytes().lstrip(_RESTARTS)
    return places[: len(places) - len(rest) + 1] if rest and rest[0] == _END else None


def _tiles(width: int, height: int, sampling: bytes, interval: int, ends: Int[np.ndarray, " markers"]) -> _Tiles | None:
    """If every row of coding units begins after a marker, and no marker is missing."""
    unit_width, unit_height = 8 * (max(sampling) >> 4), 8 * max(factors & 15 for factors in sampling)
    across, spare = divmod(-(-width // unit_width), interval)
    down = -(-height // unit_height)
    if spare or len(ends) != across * down:
        return None
    return _Tiles(interval * unit_width, unit_height, ends.reshape(down, across))
