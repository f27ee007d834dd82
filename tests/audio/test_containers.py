import contextlib
import io

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from rnnhub import RnnhubError
from rnnhub.audio import containers, reading
from rnnhub.audio.reading import probe_streams, read_audio
from tests.audio.sounds import FORMATS, encode_audio, make_flac_with_declared_length, make_noise, make_tone

SAMPLES = make_tone(1) + make_noise(16_000) / 30
# For each format: the bytes that precede the size of its samples, the distance from them, and the size's encoding.
SIZE_FIELDS = {
    "WAV": (b"data", 4, 4, "little"),
    "WAVEX": (b"data", 4, 4, "little"),
    "RF64": (b"ds64", 16, 8, "little"),
    "W64": (b"data", 16, 8, "little"),
    "AIFF": (b"SSND", 4, 4, "big"),
    "CAF": (b"data", 4, 8, "big"),
    "AU": (b".snd", 8, 4, "big"),
    "FLAC": (b"fLaC", 22, 4, "big"),
}
ALL_FORMATS = [*FORMATS, *((name, None) for name in ("RF64", "W64", "AIFF", "CAF", "AU", "NIST"))]
LIST_CHUNK = b"LIST\x10\0\0\0INFOINAM\4\0\0\0abc\0"
ID3V1_TAG = b"TAG" + b"title".ljust(125, b"\0")
ID3V2_TAG = b"ID3\4\0\0\0\0\0\x0dTIT2\0\0\0\3\0\0\3ab"


def replace_size(file, format, size):
    marker, distance, width, byte_order = SIZE_FIELDS[format]
    offset = file.index(marker) + distance
    return file[:offset] + size.to_bytes(width, byte_order) + file[offset + width :]


def decode_reference(file):
    return soundfile.read(io.BytesIO(file), dtype="float32")[0]


@pytest.mark.parametrize("size", [0, 1, 8000, 8001, 0x7FFFFFFF, 0xFFFFFFFF])
@pytest.mark.parametrize("format", SIZE_FIELDS)
def test_read_audio_corrects_stated_size(tmp_path, format, size):
    file = encode_audio(SAMPLES, format=format)
    (path := tmp_path / "clip").write_bytes(misstated := replace_size(file, format, size))
    expected = decode_reference(file)
    for source in (path, misstated, io.BytesIO(misstated)):
        np.testing.assert_array_equal(read_audio(source), expected)
    np.testing.assert_array_equal(read_audio({"path": path, "offset": 0.75}), expected[12_000:])
    assert path.read_bytes() == misstated


@pytest.mark.parametrize("format", ["WAV", "RF64", "W64", "AIFF", "FLAC"])
def test_read_audio_reads_complete_file_with_overstated_size(format):
    file = encode_audio(SAMPLES, format=format)
    np.testing.assert_array_equal(read_audio(replace_size(file, format, 50_000)), decode_reference(file))


@pytest.mark.parametrize("trailer", [b"", LIST_CHUNK])
def test_read_audio_reads_wav_with_unfinished_header(trailer):
    file = encode_audio(SAMPLES)
    unfinished = file[:4] + (36).to_bytes(4, "little") + replace_size(file, "WAV", 0)[8:]
    np.testing.assert_array_equal(read_audio(unfinished + trailer), decode_reference(file))


@pytest.mark.parametrize("trailer", [LIST_CHUNK, LIST_CHUNK[:-5], ID3V1_TAG, ID3V2_TAG, bytes(500), b"\r\n"])
@pytest.mark.parametrize(("subtype", "sample_count"), [("PCM_16", 800), ("PCM_U8", 801), ("PCM_24", 801)])
def test_read_audio_does_not_decode_trailing_metadata(subtype, sample_count, trailer):
    file = encode_audio(SAMPLES[:sample_count], subtype=subtype)
    np.testing.assert_array_equal(read_audio(file + trailer), decode_reference(file))


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3"])
def test_read_audio_skips_id3_tags(format):
    file = encode_audio(SAMPLES, format=format)
    tagged = ID3V2_TAG + file + ID3V1_TAG
    np.testing.assert_allclose(read_audio(tagged * 2), np.tile(decode_reference(file), 2), atol=1e-5)


@pytest.mark.parametrize(("format", "subtype"), ALL_FORMATS)
def test_read_audio_joins_concatenated_streams(format, subtype):
    files = [
        encode_audio(part, 16_000, format, subtype) for part in (SAMPLES, make_tone(0.5, hertz=313), SAMPLES[:4000])
    ]
    expected = np.concatenate(list(map(decode_reference, files)))
    np.testing.assert_allclose(read_audio(b"".join(files)), expected, atol=1e-5)
    segment = read_audio({"bytes": b"".join(files), "start": 0.75, "end": 1.625})
    np.testing.assert_allclose(segment, expected[12_000:26_000], atol=0.02)


@pytest.mark.parametrize(("format", "subtype"), ALL_FORMATS)
def test_read_audio_refuses_truncated_last_stream(format, subtype):
    file = encode_audio(np.tile(SAMPLES, 3), 16_000, format, subtype)
    with pytest.raises(RnnhubError, match="cut short or damaged"):
        read_audio(file + file[: len(file) * 3 // 4])


def test_read_audio_joins_streams_of_different_formats_and_rates():
    stereo = np.stack([make_tone(0.5, 44_100)] * 2, 1)
    files = [
        encode_audio(make_tone(0.5, 8000), 8000, "FLAC"),
        encode_audio(stereo, 44_100, "OGG"),
        encode_audio(SAMPLES),
    ]
    files.append(encode_audio(SAMPLES, format="MP3"))
    expected = np.concatenate(list(map(read_audio, files)))
    np.testing.assert_array_equal(read_audio(b"".join(files)), expected)
    np.testing.assert_array_equal(read_audio({"bytes": b"".join(files), "offset": 1.5}), expected[24_000:])
    streams = probe_streams(io.BytesIO(b"".join(files)))
    assert [stream[1:] for stream in streams] == [(8000, 1, 4000), (44_100, 2, 22_050), *[(16_000, 1, 16_000)] * 2]


def test_read_audio_joins_streamed_wav_files():
    file = encode_audio(SAMPLES)
    streamed = replace_size(file, "WAV", 0xFFFFFFFF)
    np.testing.assert_array_equal(read_audio(streamed * 2), np.tile(decode_reference(file), 2))


@given(st.integers(1, 20_000), st.sampled_from([8000, 11_000, 11_025, 44_100]), st.sampled_from([1, 2]))
def test_probe_streams_counts_flac_samples_from_frames(sample_count, rate, channel_count):
    samples = np.random.default_rng(sample_count).uniform(-1, 1, (sample_count, channel_count))
    (stream,) = probe_streams(io.BytesIO(replace_size(encode_audio(samples, rate, "FLAC"), "FLAC", 0)))
    assert stream.frame_count == sample_count


def test_probe_streams_counts_flac_samples_past_one_byte_frame_numbers():
    (stream,) = probe_streams(io.BytesIO(make_flac_with_declared_length(5, np.zeros(4096 * 200))))
    assert stream.frame_count == 4096 * 200


def test_read_audio_refuses_flac_truncated_between_frames():
    file = encode_audio(SAMPLES, format="FLAC")
    with pytest.raises(RnnhubError, match="cut short"):
        read_audio(file[: file.rindex(b"\xff\xf8\x75")])


def test_read_audio_limits_stream_count(monkeypatch):
    monkeypatch.setattr(containers, "MAX_STREAM_COUNT", 3)
    assert len(read_audio(encode_audio(SAMPLES[:10]) * 3)) == 30
    with pytest.raises(RnnhubError, match="more than 3 streams"):
        read_audio(encode_audio(SAMPLES[:10]) * 4)


def test_read_audio_scans_file_once_for_many_segments(tmp_path, monkeypatch):
    scanned = []
    monkeypatch.setattr(reading, "find_sections", lambda *args: scanned.append(args) or containers.find_sections(*args))
    (path := tmp_path / "long.flac").write_bytes(file := encode_audio(SAMPLES, format="FLAC"))
    assert [len(read_audio({"path": path, "offset": offset})) for offset in (0, 0.5)] == [16_000, 8000]
    assert len(scanned) == 1
    path.write_bytes(file * 2)
    assert len(read_audio({"path": path, "offset": 0.5})) == 24_000


@pytest.mark.parametrize(("format", "subtype"), ALL_FORMATS)
@given(offset=st.integers(0, 120), patch=st.binary(min_size=1, max_size=8), length=st.integers(0, 4000))
def test_read_audio_reads_or_refuses_corrupted_streams(format, subtype, offset, patch, length):
    file = encode_audio(SAMPLES[:800], 16_000, format, subtype)
    assert len(read_audio(file)) >= 800
    corrupted = file[:offset] + patch + file[offset + len(patch) :]
    for content in (corrupted + file[:length], file + corrupted[:length]):
        with contextlib.suppress(RnnhubError):
            assert np.isfinite(read_audio(content)).all()


@pytest.mark.parametrize(
    "trailer",
    [bytes(200_000), bytes(64) + ID3V1_TAG, ID3V1_TAG + bytes(384), bytes(5000) + ID3V2_TAG, b"\xff" * 300, b"x\x1a"],
    ids=["long padding", "padding and tag", "tag and padding", "padding and ID3v2", "erased flash", "stray bytes"],
)
@pytest.mark.parametrize(
    ("format", "subtype"), [("WAV", "PCM_16"), ("WAV", "PCM_U8"), ("RF64", "PCM_16"), ("AIFF", "PCM_16")]
)
def test_read_audio_ignores_junk_after_correctly_sized_data(format, subtype, trailer):
    file = encode_audio(SAMPLES[:801], format=format, subtype=subtype)
    np.testing.assert_array_equal(read_audio(file + trailer), decode_reference(file))
    np.testing.assert_array_equal(read_audio((file + trailer) * 2), np.tile(decode_reference(file), 2))


@pytest.mark.parametrize("trailer", [b"", ID3V1_TAG], ids=["untagged", "tagged"])
@pytest.mark.parametrize("silence_length", [0, 50_000])
def test_read_audio_reads_samples_appended_after_last_header_update(silence_length, trailer):
    file = encode_audio(np.concatenate([SAMPLES[:4000], np.zeros(silence_length), SAMPLES]))
    stale_header = encode_audio(SAMPLES[:4000])[:44]
    np.testing.assert_array_equal(read_audio(stale_header + file[44:] + trailer), decode_reference(file))
