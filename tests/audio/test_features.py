import kaldi_native_fbank as kaldi
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnnhub import RnnhubError
from rnnhub.audio.features import ENERGY_FLOOR, SILENCE_LOG_ENERGY, LogMel, LogMelStream
from tests.audio.sounds import make_noise, make_syllables

FEATURES = LogMel()


@pytest.mark.parametrize(("bins", "max_frequency"), [(80, 8000), (64, 8000), (40, 3700)])
def test_log_mel_matches_kaldi_up_to_band_scale(bins, max_frequency):
    options = kaldi.FbankOptions()
    options.frame_opts.dither, options.frame_opts.preemph_coeff, options.frame_opts.window_type = 0, 0, "hann"
    options.mel_opts.num_bins, options.mel_opts.high_freq, options.use_log_fbank = bins, max_frequency, False
    reference, samples = kaldi.OnlineFbank(options), make_syllables(3) + 0.005
    reference.accept_waveform(16_000, np.pad(samples, 120).tolist())
    energies = np.array([reference.get_frame(frame) for frame in range(reference.num_frames_ready)])
    features = LogMel(bins, max_frequency)
    np.testing.assert_allclose(features(samples), np.log(energies / (150 * features.widths) + ENERGY_FLOOR), atol=5e-3)


def test_log_mel_of_white_noise_equals_variance_in_every_band():
    np.testing.assert_allclose(np.exp(FEATURES(make_noise(160_000) / 10)).mean(0)[2:], 0.01, rtol=0.2)


@given(st.integers(0, 3000), st.lists(st.integers(0, 3000), max_size=10))
def test_log_mel_stream_is_independent_of_chunking(length, split_indices):
    samples, stream = make_noise(3000)[:length], LogMelStream(FEATURES)
    expected = FEATURES(samples)
    assert (expected.shape, expected.dtype) == ((-(-length // 160), 80), np.float32)
    for _ in range(2):
        frames = [*map(stream.feed, np.split(samples, sorted(split_indices))), stream.finish()]
        np.testing.assert_array_equal(np.concatenate(frames), expected)


def test_log_mel_frame_is_centered_on_its_hop():
    click = np.zeros(1600)
    click[5 * 160 + 80] = 1
    levels = FEATURES(click)[:, 40]
    assert levels.argmax() == 5
    assert levels[4] == pytest.approx(levels[6], abs=0.01)


def test_log_mel_of_silence_matches_16_bit_quantization_noise():
    silence = FEATURES(np.zeros(1600))
    np.testing.assert_allclose(silence, SILENCE_LOG_ENERGY, rtol=1e-6)
    assert np.abs(FEATURES(make_noise(1600) * 2**-15 / 12**0.5) - silence).max() < 0.6


@pytest.mark.parametrize("settings", [(0, 8000), (80, 9000), (200, 8000)])
def test_log_mel_rejects_invalid_bands(settings):
    with pytest.raises(RnnhubError, match="bins"):
        LogMel(*settings)
