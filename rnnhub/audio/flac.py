"""The sample count of a FLAC stream, taken from its last frame because STREAMINFO may misstate it (RFC 9639)."""

import re

SAMPLE_COUNT_OFFSET = 21  # of the 5 bytes whose low 36 bits are STREAMINFO's sample count
MAX_FRAME_HEADER_BYTES = 16
_COUNT_MASK = 2**36 - 1
_PLACEHOLDER_COUNTS = (0, 2**32 - 1, _COUNT_MASK)
_BLOCK_SIZES = {1: 192} | {code: 144 << code for code in range(2, 6)} | {code: 1 << code for code in range(8, 16)}


def get_tail_size(header: bytes) -> int:
    """Return a byte count that covers the last two frames, even uncompressed, and any trailing tag."""
    channel_count = (header[20] >> 1 & 7) + 1
    return 2 * int.from_bytes(header[10:12]) * channel_count * 4 + 4096


def correct_sample_count(header: bytes, first_frame: bytes, tail: bytes) -> bytes:
    """Return the 5 bytes for `SAMPLE_COUNT_OFFSET`. A truncated stream keeps its count, so that decoding fails.

    Args:
        header: The stream's first 26 bytes.
        first_frame: The first `MAX_FRAME_HEADER_BYTES` bytes after the metadata blocks.
        tail: The last `get_tail_size(header)` bytes of the frames.
    """
    field = int.from_bytes(header[SAMPLE_COUNT_OFFSET : SAMPLE_COUNT_OFFSET + 5])
    stated_count, block_size = field & _COUNT_MASK, int.from_bytes(header[10:12])
    if (frame := _parse_frame_header(first_frame, block_size)) is None:
        return field.to_bytes(5)
    first_index, count = frame[0], 0
    frame_ends = {first_index}
    for match in re.finditer(re.escape(first_frame[:2]), tail):
        if frame := _parse_frame_header(tail[match.start() : match.start() + MAX_FRAME_HEADER_BYTES], block_size):
            # Compressed data can imitate a header, but not one that continues an earlier frame.
            if frame[0] in frame_ends:
                count = max(count, frame[1] - first_index)
            frame_ends.add(frame[1])
    # With a fixed block size, only the final frame of a complete stream is shorter.
    is_complete = header[8:10] == header[10:12] and count % max(1, block_size) > 0
    if count <= _COUNT_MASK and (count > stated_count or is_complete or stated_count in _PLACEHOLDER_COUNTS):
        field += count - stated_count
    return field.to_bytes(5)


def _parse_frame_header(data: bytes, block_size: int) -> tuple[int, int] | None:
    """Return the frame's first sample index and its end, or None if `data` starts with no valid header."""
    data = data.ljust(MAX_FRAME_HEADER_BYTES, b"\0")
    size_code, rate_code = divmod(data[2], 16)
    leading_ones = 8 - (data[4] ^ 0xFF).bit_length()  # the frame number is coded like UTF-8
    if data[:2] not in (b"\xff\xf8", b"\xff\xf9") or not size_code or leading_ones in (1, 8):
        return None
    number, number_end = data[4] & 0x7F >> leading_ones, 4 + max(1, leading_ones)
    for byte in data[5:number_end]:
        number = number << 6 | byte & 0x3F
    size_end = number_end + {6: 1, 7: 2}.get(size_code, 0)
    if _compute_crc8(data[: size_end + {12: 1, 13: 2, 14: 2}.get(rate_code, 0) + 1]):
        return None
    start = number if data[1] & 1 else number * block_size
    return start, start + _BLOCK_SIZES.get(size_code, int.from_bytes(data[number_end:size_end]) + 1)


def _compute_crc8(data: bytes) -> int:
    """Return 0 if `data` ends with its own checksum."""
    crc = 0
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc << 1 ^ (0x107 if crc & 0x80 else 0)
    return crc
