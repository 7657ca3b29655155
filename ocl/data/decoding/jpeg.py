"""Decodes only a region of a JPEG, when that cannot hide any damage to the file.

libjpeg is given a smaller file that contains the region. Huffman decoding can begin only at the start of the scan or
after a restart marker. So the rows below the region can be dropped from any file. The blocks above and beside it can be
dropped only if the file has a grid of restart markers.
"""

import struct
from typing import Literal, NamedTuple

import numpy as np
import simplejpeg
from jaxtyping import Int, UInt8

from ocl.data.decoding.decode import decode_slot, open_image, orientation_of
from ocl.data.decoding.rasters import MAX_PIXELS
from ocl.data.transforms import Box

Colours = Literal["GRAY", "RGB", "BGR"]

_FRAMES = (0xC0, 0xC1)  # sequential, with Huffman codes
_TABLES = (0xC4, 0xDB)
_METADATA, _COMMENT = range(0xE0, 0xF0), 0xFE
_SCAN, _INTERVAL, _END = 0xDA, 0xDD, 0xD9
_RESTARTS = bytes(range(0xD0, 0xD8))  # a file cycles through these markers
# These common segments hold no orientation, and Pillow accepts any complete one. So Pillow's slow parser is skipped.
_SAFE_SEGMENTS, _SAFE_LENGTH = (b"JFIF\x00", b"ICC_PROFILE\x00"), 16
_ALL_COEFFICIENTS = b"\x00\x3f\x00"
_LONGEST_SCAN = 2**26  # bounds the memory that the search for the scan's end takes


class Region(NamedTuple):
    """The decoded pixels of a part of a JPEG."""

    pixels: UInt8[np.ndarray, "height width 1_or_3"]
    left: int  # the region's corner, in the file's own pixels
    top: int


class _Tiles(NamedTuple):
    """The pieces of the scan between restart markers, each of which can be decoded alone."""

    width: int
    height: int
    starts: Int[np.ndarray, "down across"]  # the offset of each tile's first byte
    ends: Int[np.ndarray, "down across"]  # the offset of the last byte of each tile's closing marker


class BaselineJpeg(NamedTuple):
    """A grey or colour JPEG with a single scan that runs unbroken to the end marker.

    libjpeg tolerates every fault within such a scan. So a full decode could not have failed in the part that is
    skipped.
    """

    contents: bytes
    width: int  # as stored, before the orientation is applied
    height: int
    is_grey: bool
    orientation: int
    size_offset: int  # where the file stores its height and width
    scan_offset: int  # where the compressed data begins
    tiles: _Tiles | None

    def decode_region(self, box: Box, shrink: int, colours: Colours) -> Region | None:
        """Decodes a region that covers `box`, `shrink` (1, 2, 4 or 8) times smaller.

        Returns None if the file's tables are unusable.
        """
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
        struct.pack_into(">HH", smaller, self.size_offset, height, width)
        least = {"min_height": -(-height // shrink), "min_width": -(-width // shrink)} if shrink > 1 else {}
        try:
            with decode_slot(width * height // shrink**2):
                # Strict decoding would refuse the unused data below the region.
                pixels = simplejpeg.decode_jpeg(smaller, colours, strict=False, **least)
        except ValueError:
            return None
        return Region(pixels, left, top)

    def _with_only(self, tiles: _Tiles, rows: range, columns: range) -> bytearray:
        ends = tiles.ends[rows.start : rows.stop, columns.start : columns.stop]
        markers = (_RESTARTS * (ends.size // len(_RESTARTS) + 1))[: ends.size - 1] + bytes([_END])
        renumbered = np.frombuffer(self.contents, np.uint8).copy()
        renumbered[ends.ravel()] = np.frombuffer(markers, np.uint8)
        file, starts = renumbered.data, tiles.starts[rows.start : rows.stop, columns.start].tolist()
        pieces = [file[start : end + 1] for start, end in zip(starts, ends[:, -1].tolist(), strict=True)]
        return bytearray().join([file[: self.scan_offset], *pieces])


def parse_baseline(contents: bytes) -> BaselineJpeg | None:
    """Parses a JPEG's headers. Returns None if the ordinary decoder must read the file or report its damage."""
    try:
        return _parse(contents)
    except Exception:  # headers fail in many ways, in Pillow and libjpeg too
        return None


def _parse(contents: bytes) -> BaselineJpeg | None:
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
            has_metadata |= length < _SAFE_LENGTH or not contents.startswith(_SAFE_SEGMENTS, at + 4)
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
    tiles = _tiles(width, height, sampling, interval, scan, ends) if interval else None
    return BaselineJpeg(contents, width, height, components == 1, orientation, frame + 5, scan, tiles)


def _markers(contents: bytes, scan: int) -> Int[np.ndarray, " markers"] | None:
    """Returns the offsets of the restart markers and the end marker, or None if another marker comes before the end."""
    file = np.frombuffer(contents, np.uint8)[: scan + _LONGEST_SCAN]
    is_code = (file[scan:-1] == 0xFF) & (file[scan + 1 :] != 0)  # 0xFF 0x00 is data
    offsets = is_code.nonzero()[0] + (scan + 1)
    rest = file[offsets].tobytes().lstrip(_RESTARTS)
    return offsets[: len(offsets) - len(rest) + 1] if rest and rest[0] == _END else None


def _tiles(
    width: int, height: int, sampling: bytes, interval: int, scan: int, ends: Int[np.ndarray, " markers"]
) -> _Tiles | None:
    """Returns the tiles, or None unless every row of coding units begins after a marker and no marker is missing."""
    unit_width, unit_height = 8 * (max(sampling) >> 4), 8 * max(factors & 15 for factors in sampling)
    across, spare = divmod(-(-width // unit_width), interval)
    down = -(-height // unit_height)
    if spare or len(ends) != across * down:
        return None
    starts = np.concatenate([[scan], ends[:-1] + 1])
    return _Tiles(interval * unit_width, unit_height, starts.reshape(down, across), ends.reshape(down, across))
