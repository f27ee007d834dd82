import io
import os
import tracemalloc

import numpy as np
import pytest
import soundfile
import soxr
import torch
from hypothesis import given
from hypothesis import strategies as st

from rnnhub import RnnhubError
from rnnhub.audio import reading
from rnnhub.audio.reading import read_audio, read_blocks
from rnnhub.audio.samples import Resampler
from tests.audio.sounds import FORMATS, encode_audio, make_flac_with_declared_length, make_noise, make_tone


@pytest.mark.parametrize(("format", "subtype"), FORMATS)
def test_read_audio_in_blocks_matches_single_read(monkeypatch, format, subtype):
    monkeypatch.setattr(reading, "BLOCK_SAMPLES", 3000)
    tone = make_tone(0.5, 48_000)
    file = encode_audio(np.stack([tone * 1.5, tone / 2], 1), 48_000, format, subtype)
    samples = read_audio(file)
    assert samples.dtype == np.float32
    np.testing.assert_allclose(samples[800:-800], make_tone()[800:-800], atol=0.06)
    expected = soundfile.read(io.BytesIO(file), dtype="float32")[0].mean(1)
    np.testing.assert_allclose(samples, soxr.resample(expected, 48_000, 16_000), atol=1e-5)


@pytest.mark.parametrize(("format", "subtype"), FORMATS)
def test_read_audio_extracts_segment_and_rejects_truncated_file(format, subtype):
    file = encode_audio(make_tone(3, hertz=313) + make_noise(48_000) / 30, 16_000, format, subtype)
    segment = read_audio({"bytes": file, "offset": 1.5, "duration": 0.25})
    np.testing.assert_allclose(segment, read_audio(file)[24_000:28_000], atol=0.02)
    for fraction in (0.5, 0.95):
        with pytest.raises(RnnhubError, match="damaged"):
            read_audio(file[: int(len(file) * fraction)])


def test_read_audio_accepts_paths_bytes_and_file_objects(tmp_path):
    (path := tmp_path / "录音.mp3").write_bytes(
        file := encode_audio(make_tone(0.1), subtype="FLOAT")
    )  # the suffix does not determine the format
    reader, writer = os.pipe()
    os.write(writer, file)
    os.close(writer)
    with path.open("rb") as opened, os.fdopen(reader, "rb") as pipe:
        opened.read(5)
        for audio in (path, str(path), file, opened, pipe, {"bytes": None, "path": path}, {"bytes": file, "path": "x"}):
            np.testing.assert_array_equal(read_audio(audio), make_tone(0.1))


def test_read_audio_reads_piped_wav_without_size():
    file = encode_audio(make_tone())
    assert len(read_audio(file[:4] + b"\xff" * 4 + file[8:40] + b"\xff" * 4 + file[44:])) == 8000


def test_read_audio_never_silently_truncates_headerless_mp3():
    def encode_headerless_mp3(*pieces):
        file = encode_audio(np.concatenate(pieces), format="MP3")
        return file[file.index(file[:2], 100) :]

    loud, quiet = make_noise(16_000) / 5, np.zeros(16_000)
    assert len(read_audio(encode_headerless_mp3(quiet, loud))) >= 32_000
    for file in (
        encode_headerless_mp3(loud, *[quiet] * 4),
        encode_audio(loud, format="MP3") + encode_headerless_mp3(loud),
    ):
        with pytest.raises(RnnhubError, match="length is missing or wrong"):
            read_audio(file)


def test_read_audio_accepts_lists_arrays_and_tensors():
    tone = make_tone()
    stereo = np.stack([tone * 1.5, tone / 2])
    integers = [
        (tone * 2**15).astype(np.int16),
        (tone * 2**31).astype(np.int32),
        (tone * 128 + 128).astype(np.uint8),
    ]
    tensors = [torch.tensor(stereo, requires_grad=True), torch.tensor(tone).bfloat16()]
    for samples in [tone.tolist(), tone.astype(float), tone[None], stereo, stereo.T, *integers, *tensors]:
        for key in ("raw", "array"):
            result = read_audio({key: samples, "sampling_rate": 16_000, "path": "elsewhere.wav"})
            assert result.dtype == np.float32
            np.testing.assert_allclose(result, tone, atol=0.008)
    np.testing.assert_array_equal(read_audio({"raw": tone, "sampling_rate": 16_000, "offset": 0.25}), tone[4000:])


@pytest.mark.parametrize("samples", [[], np.zeros((2, 0)), np.zeros((0, 2))])
def test_read_audio_accepts_empty_input(samples):
    assert list(read_blocks({"raw": samples, "sampling_rate": 8000})) == []
    assert read_audio(encode_audio(np.zeros(0), 8000)).shape == (0,)


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (b"", "has no bytes"),
        (b"Some text, which is no recording." * 9, "is not WAV, FLAC"),
        ("nowhere.wav", "Cannot read nowhere.wav"),
        (".", "Cannot read"),
        (make_tone(), "sampling_rate"),
        (None, "Give a path"),
        (io.StringIO("a"), "open binary file"),
        ({"raw": make_tone()}, "sampling rate None"),
        ({"raw": make_tone(), "sampling_rate": 44.1}, "in hertz"),
        (encode_audio(make_tone(), 1), "in hertz"),
        (encode_audio(np.array([0, np.nan]), subtype="FLOAT"), "NaN"),
        ({"raw": [0, np.inf], "sampling_rate": 8000}, "infinite"),
        ({"raw": make_tone() * 32768, "sampling_rate": 8000}, "between -1 and 1"),
        ({"raw": [1, 2], "sampling_rate": 8000}, "scale is unknown"),
        ({"raw": b"\0\0", "sampling_rate": 8000}, "raw PCM"),
        ({"raw": [[0.0], [0.0, 0.0]], "sampling_rate": 8000}, "different lengths"),
        ({"raw": np.zeros((2, 2, 9)), "sampling_rate": 8000}, "shape"),
        ({"raw": np.zeros((80, 300)), "sampling_rate": 8000}, "64 channels"),
        ({"bytes": encode_audio(make_tone()), "offset": 2}, "lasts 0.5 s"),
        ({"bytes": encode_audio(make_tone()), "duration": -1}, "number of seconds"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_audio_rejects_invalid_input(audio, message):
    with pytest.raises(RnnhubError, match=message):
        read_audio(audio)


@given(st.sampled_from([8000, 16_000, 22_050, 44_100]), st.lists(st.integers(0, 5000), max_size=12), st.booleans())
def test_resampler_chunks_match_offline_result(rate, split_indices, stereo):
    samples = make_noise(10_000).reshape(5000, 2) / 4 if stereo else make_noise(5000) / 4
    expected, resampler = read_audio({"raw": samples, "sampling_rate": rate}), Resampler(rate, 1 + stereo)
    for _ in range(2):
        chunks = [*map(resampler.feed, np.split(samples, sorted([0, 1, 3, *split_indices]))), resampler.finish()]
        np.testing.assert_array_equal(np.concatenate(chunks), expected)


def test_downmix_does_not_cancel_opposite_phase_channels():
    noise = make_noise(16_000).reshape(8000, 2) / 1000
    stereo = np.concatenate([noise, make_tone()[:, None] * [1, -0.9] + noise]).astype(np.float32)
    offline, resampler = read_audio(encode_audio(stereo, subtype="FLOAT")), Resampler(16_000, 2)
    np.testing.assert_allclose(offline[8050:], make_tone()[50:] * 0.95, atol=0.005)
    np.testing.assert_array_equal(np.concatenate([*map(resampler.feed, np.array_split(stereo, 37))]), offline)
    resampler.finish()
    voices = np.stack([make_tone(), make_tone(hertz=313)], 1)
    np.testing.assert_allclose(resampler.feed(voices), voices.mean(1), atol=1e-6)


@pytest.mark.parametrize("signs", [[1, -1], [1, -1, 0], [0, 1, -1], [1, -1, 1, -1], [1, 1, -1, -1]])
def test_resampler_keeps_opposite_phase_after_in_phase_intro(signs):
    intro, speech = make_tone(1)[:, None] * np.abs(signs), make_tone(1, hertz=313)[:, None] * signs / 5
    samples = np.concatenate([intro, speech]).astype(np.float32)
    offline, resampler = read_audio({"raw": samples, "sampling_rate": 16_000}), Resampler(16_000, len(signs))
    assert offline[20_100:].std() > 0.49 * speech[:, 1].std()
    np.testing.assert_array_equal(np.concatenate([*map(resampler.feed, np.array_split(samples, 37))]), offline)


def test_resampler_rejects_wrong_channel_count():
    with pytest.raises(RnnhubError, match="channels=1"):
        Resampler(8000).feed(np.zeros((100, 2)))


def test_read_blocks_uses_bounded_memory(tmp_path):
    soundfile.write(tmp_path / "long.wav", np.zeros(8000 * 600, np.int16), 8000)
    tracemalloc.start()
    try:
        assert sum(map(len, read_blocks(tmp_path / "long.wav"))) == 16_000 * 600
        assert tracemalloc.get_traced_memory()[1] < 6e6  # the result takes 38 MB
    finally:
        tracemalloc.stop()


def test_duration_limit_applies_to_segment_with_or_without_header_length(monkeypatch):
    monkeypatch.setattr(reading, "MAX_HOURS", 2 / 3600)
    stated, unstated = (make_flac_with_declared_length(length, make_tone(3)) for length in (48_000, 0))
    for file in (stated, unstated, encode_audio(make_tone(1)) * 3):
        with pytest.raises(RnnhubError, match="exceeds the limit"):
            next(read_blocks(file))
    assert (
        len(read_audio({"bytes": stated, "offset": 1})) == len(read_audio({"bytes": stated, "duration": 2})) == 32_000
    )
