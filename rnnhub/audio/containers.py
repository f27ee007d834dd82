"""Splitting of an audio file into its concatenated streams, and correction of their stated sizes.

libsndfile decodes one stream, and stops where its header says. Recorders that crash or write to a pipe leave a wrong
size there, and `cat` or an Ogg chain puts further streams behind it.
"""

import io
import re
from typing import IO, Any, Literal, NamedTuple

from rnnhub.audio import flac
from rnnhub.utils.errors import RnnhubError

MAX_STREAM_COUNT = 4096  # each needs its own decoder
MAX_CHUNK_COUNT = 256  # before the samples, and again after them
MIN_PLACEHOLDER_SIZE = 0x7F000000  # a program that writes to a pipe states at least this size
MAX_JUNK_BYTES = 4096  # after a consistent header's end; more are samples from after the header's last update
SCAN_BYTES = 1 << 16
_HEADER_BYTES = 64  # enough for every signature
_W64_GUID = bytes.fromhex("f3acd3118cd100c04f8edb8a")
_OGG_START = b"OggS\0\2" + bytes(8)
_XING_FRAME = rb"\xff[\xe2-\xfb]..(?:..)?\0{7,32}(?:Xing|Info)\0\0\0"
# Each is long enough not to occur in samples by chance, and starts with a literal, which `re` scans for quickly.
_SIGNATURES = (
    *(rb"RIFF....WAVE", rb"RIFX....WAVE", rb"RF64....WAVE", rb"riff\x2e\x91\xcf\x11", rb"FORM....AIF[FC]"),
    *(rb"caff\0\x01\0\0", rb"\.snd\0\0.{6}\0\0\0", rb"NIST_1A\n", rb"fLaC[\0\x80]\0\0\x22", _OGG_START, _XING_FRAME),
    rb"ID3[\2-\4]\0[\0-\xf0][\0-\x7f]{4}[A-Z]{2}[A-Z0-9]",
)
_STREAM_START = re.compile(b"|".join(_SIGNATURES), re.DOTALL)
_SAMPLES_END = re.compile(b"|".join([*_SIGNATURES, rb"LIST....(?:INFO|adtl)", rb"id3 ....ID3", rb"ID3 ....ID3"]), re.S)
_TRAILER_START = re.compile(b"|".join([*_SIGNATURES, rb"TAG|APETAGEX|LIST|id3 |ID3 |\Z"]), re.DOTALL)
_NOT_PADDING = re.compile(rb"[^\0\r\n]")
_ID3V1_BYTES = 128


class Section(NamedTuple):
    """One stream's byte range in a file, and the bytes that replace a wrong size at the file offset `patch_offset`."""

    start: int
    end: int
    patch_offset: int = 0
    patch: bytes = b""


class SectionReader(io.RawIOBase):
    """A read-only file view of a `Section`, with its patch applied."""

    def __init__(self, file: IO[bytes], section: Section) -> None:
        self._file, self._section, self._position = file, section, 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._section.end - self._section.start)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, end, patch_offset, patch = self._section
        offset = min(end, start + self._position)
        data = _read_at(self._file, offset, min(len(buffer), end - offset))
        buffer[: len(data)] = data
        for index in range(max(offset, patch_offset), min(offset + len(data), patch_offset + len(patch))):
            buffer[index - offset : index - offset + 1] = patch[index - patch_offset : index - patch_offset + 1]
        self._position += len(data)
        return len(data)


class _ChunkFormat(NamedTuple):
    byte_order: Literal["little", "big"]
    header_size: int  # before the first chunk
    data_id: bytes
    size_width: int = 4
    alignment: int = 2
    counted_header_size: int = 0  # the part of a chunk's own header that its size includes


_CHUNK_FORMATS = {
    b"RIFF": _ChunkFormat("little", 12, b"data"),
    b"RF64": _ChunkFormat("little", 12, b"data"),
    b"RIFX": _ChunkFormat("big", 12, b"data"),
    b"FORM": _ChunkFormat("big", 12, b"SSND"),
    b"caff": _ChunkFormat("big", 8, b"data", size_width=8, alignment=1),
    b"riff": _ChunkFormat("little", 40, b"data" + _W64_GUID, size_width=8, alignment=8, counted_header_size=24),
}


def find_sections(file: IO[bytes], name: str) -> list[Section]:
    """Return at least one section. Raise an `RnnhubError`, which calls the file `name`, if one is truncated."""
    parser = _Parser(file, name)
    sections = [parser.parse_section(0)]
    while parser.skip_id3_tags(start := parser.search(_STREAM_START, sections[-1].end)) < parser.size:
        if len(sections) == MAX_STREAM_COUNT:
            raise RnnhubError(f"{name} concatenates more than {MAX_STREAM_COUNT:,} streams. Encode it as one.")
        sections.append(parser.parse_section(start))
    return sections


def has_xing_header(data: bytes) -> bool:
    """Return whether the MP3 that starts with `data` states its length. libsndfile estimates that of any other."""
    return bool(re.search(_XING_FRAME, data, re.DOTALL))


def _read_at(file: IO[bytes], offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


class _Parser:
    """A parser of one file's container structure. All offsets are from the start of the file."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.file, self.name, self.size = file, name, file.seek(0, io.SEEK_END)

    def read(self, offset: int, size: int) -> bytes:
        return _read_at(self.file, min(offset, self.size), size)

    def skip_id3_tags(self, offset: int) -> int:
        for _ in range(MAX_CHUNK_COUNT):
            if not (match := re.match(rb"ID3[\2-\4].(.)([\0-\x7f]{4})", self.read(offset, 10), re.DOTALL)):
                break
            footer_size = 10 if match[1][0] & 0x10 else 0
            offset += 10 + footer_size + sum(byte << 7 * index for index, byte in enumerate(reversed(match[2])))
        return offset

    def search(self, pattern: re.Pattern[bytes], start: int) -> int:
        """Return the offset of the first match from `start`, or the file's size."""
        for offset in range(start, self.size, SCAN_BYTES):
            if match := pattern.search(self.read(offset, SCAN_BYTES + _HEADER_BYTES)):
                return offset + match.start()
        return self.size

    def parse_section(self, tag_start: int) -> Section:
        header = self.read(start := self.skip_id3_tags(tag_start), _HEADER_BYTES)
        if not _STREAM_START.match(header):
            return Section(tag_start, self.size)
        if chunk_format := _CHUNK_FORMATS.get(header[:4]):
            return self.parse_chunked(start, header, chunk_format)
        if header.startswith(b".snd"):
            data_start = start + max(24, int.from_bytes(header[4:8]))
            end = self.find_samples_end(data_start, int.from_bytes(header[8:12]))
            return Section(start, end, start + 8, self.encode_size(end - data_start, 4, "big"))
        if header.startswith(b"NIST"):
            return self.parse_sphere(start)
        if header.startswith(b"fLaC") and len(header) == _HEADER_BYTES:
            return self.parse_flac(start, header)
        body_start = self.skip_first_pages(start) if header.startswith(_OGG_START) else start + 1
        return Section(start, self.search(_STREAM_START, body_start))

    def skip_first_pages(self, offset: int) -> int:
        """Skip the consecutive first pages of multiplexed Ogg streams, so that they are not taken for a chain."""
        for _ in range(MAX_CHUNK_COUNT):
            if not (page := self.read(offset, 27 + 255).ljust(27)).startswith(_OGG_START):
                break
            offset += 27 + page[26] + sum(page[27 : 27 + page[26]])
        return offset

    def parse_flac(self, start: int, header: bytes) -> Section:
        frames_start = start + 4
        for _ in range(MAX_CHUNK_COUNT):  # a metadata block may contain the header of the source WAV
            block_header = self.read(frames_start, 4)
            frames_start += 4 + int.from_bytes(block_header[1:])
            if not block_header or block_header[0] & 0x80:
                break
        end = self.search(_STREAM_START, frames_start)
        tail_start = min(end, max(frames_start, end - flac.get_tail_size(header)))
        first_frame = self.read(frames_start, flac.MAX_FRAME_HEADER_BYTES)
        patch = flac.correct_sample_count(header, first_frame, self.read(tail_start, end - tail_start))
        return Section(start, end, start + flac.SAMPLE_COUNT_OFFSET, patch)

    def parse_sphere(self, start: int) -> Section:
        """Parse NIST SPHERE. libsndfile reads it to the end of the section, so no size needs a patch."""
        fields = dict(re.findall(rb"(\w+) -i (\d{1,18})", header := self.read(start, 1024)))
        size = int(fields.get(b"sample_count", 0)) * int(fields.get(b"channel_count", 1))
        if header[8:16].strip() != b"1024" or b"shorten" in header:
            return Section(start, self.size)
        return Section(start, self.find_samples_end(start + 1024, size * int(fields.get(b"sample_n_bytes", 1))))

    def parse_chunked(self, start: int, header: bytes, chunk_format: _ChunkFormat) -> Section:
        byte_order, header_size, data_id, width, _, counted_header_size = chunk_format
        offset = self.skip_chunks(start + header_size, chunk_format, stop_id=data_id)
        # Some writers omit the padding after a chunk of odd size, which libsndfile tolerates.
        if self.read(offset, len(data_id)) != data_id:
            offset = self.search(re.compile(re.escape(data_id)), start)
        if (data_start := offset + len(data_id) + width) > self.size:
            return Section(start, self.size)
        size_offset, total_field = data_start - width, header[len(data_id) : len(data_id) + width]
        if header.startswith(b"RF64"):  # its sizes are in the ds64 chunk
            size_offset, width, total_field = start + 28, 8, header[20:28]
        size = max(0, int.from_bytes(self.read(size_offset, width), byte_order) - counted_header_size)
        stated_end = start + int.from_bytes(total_field, byte_order) + (0 if counted_header_size else 8)
        if data_start + size > self.size == stated_end:  # the outer size shows that the file is complete
            size = 0
        # If both sizes end at the same offset, a short remainder is junk that some other program appended.
        data_end = data_start + size
        is_complete = data_end <= self.size and 0 <= stated_end - data_end < chunk_format.alignment
        if not (is_complete and self.search(_STREAM_START, data_end) - data_end < min(size, MAX_JUNK_BYTES)):
            data_end = self.find_samples_end(data_start, size, chunk_format)
        end = self.search(_STREAM_START, self.skip_trailing_chunks(data_start, data_end, chunk_format))
        patch = self.encode_size(data_end - data_start + counted_header_size, width, byte_order)
        return Section(start, end, size_offset, patch)

    def skip_chunks(self, offset: int, chunk_format: _ChunkFormat, stop_id: bytes = b"") -> int:
        """Return the offset of the chunk `stop_id`, of the next stream, or of whatever is not a complete chunk."""
        byte_order, _, data_id, width, alignment, counted_header_size = chunk_format
        for _ in range(MAX_CHUNK_COUNT):
            header = self.read(offset, _HEADER_BYTES)
            size = int.from_bytes(header[len(data_id) : len(data_id) + width], byte_order) - counted_header_size
            end = offset + len(data_id) + width + size
            is_chunk = re.match(rb"[ -~]{4}", header) and size >= 0 and end <= self.size
            if not is_chunk or header[: len(data_id)] == stop_id or _STREAM_START.match(header):
                break
            offset = end + self.count_padding(end, -size % alignment)
        return offset

    def skip_trailing_chunks(self, data_start: int, data_end: int, chunk_format: _ChunkFormat) -> int:
        padding = self.count_padding(data_end, (data_start - data_end) % chunk_format.alignment)
        return self.skip_chunks(data_end + padding, chunk_format)

    def count_padding(self, offset: int, expected_count: int) -> int:
        return 0 if self.read(offset, expected_count).strip(b"\0") else expected_count

    def find_samples_end(self, start: int, stated_size: int, chunk_format: _ChunkFormat | None = None) -> int:
        """Trust `stated_size` only if the file's end, metadata or another stream follows it, possibly after padding."""
        end = start + stated_size
        if end > self.size + 1 and stated_size < MIN_PLACEHOLDER_SIZE:  # the last byte may be padding
            raise RnnhubError(
                f"{self.name} is cut short or damaged: its header states {stated_size:,} bytes of samples, but "
                f"{max(0, self.size - start):,} follow. Copy it again, or encode the remaining samples as a new file."
            )
        if end <= self.size:
            next_offset = self.skip_trailing_chunks(start, end, chunk_format) if chunk_format else end
            has_chunks = next_offset >= end + 8
            if stated_size:  # otherwise the header is unfinished, and zeros are silence
                next_offset = self.search(_NOT_PADDING, next_offset)
            if has_chunks or _TRAILER_START.match(self.read(next_offset, _HEADER_BYTES)):
                return end
        end = self.search(_SAMPLES_END, start)
        has_id3v1_tag = end - _ID3V1_BYTES >= start and self.read(end - _ID3V1_BYTES, 3) == b"TAG"
        return end - _ID3V1_BYTES if has_id3v1_tag else end

    def encode_size(self, size: int, width: int, byte_order: Literal["little", "big"]) -> bytes:
        if size >= 256**width:
            raise RnnhubError(f"{self.name} has more samples than its format can address. Encode it as RF64 or FLAC.")
        return max(0, size).to_bytes(width, byte_order)
