"""Feature-domain augmentations, compared with the features of the equivalently augmented waveform."""

import numpy as np
import pytest
import soxr
from hypothesis import given
from hypothesis import strategies as st

from rnnhub import RnnhubError
from rnnhub.audio.augment import Augmenter, AugmentSettings
from rnnhub.audio.effects import stretch_time, to_energies, to_features
from rnnhub.audio.features import SILENCE_LOG_ENERGY, LogMel, hz_to_mel
from tests.audio.sounds import make_noise, make_syllables

FEATURES, VOICE = LogMel(), make_syllables()
CLEAN = FEATURES(VOICE).astype(np.float16)
DEFAULT_AUGMENTER = Augmenter(AugmentSettings(), FEATURES)
EFFECTS = DEFAULT_AUGMENTER.effects
DISABLED_SETTINGS = AugmentSettings(
    **{name: 0 for name in AugmentSettings.model_fields if name.endswith("probability")},
    **{"colouring_db": 0, "gain_db": [0, 0], "frequency_masks": 0, "time_masks_per_second": 0},
)


def apply_augmentation(clips=(CLEAN,), seed=0, min_frames=1, **settings):
    return Augmenter(DISABLED_SETTINGS.replace(**settings), FEATURES)(clips, np.random.default_rng(seed), min_frames)


def compute_distance_db(first, second):
    frames = min(len(first), len(second))
    return np.abs(first[:frames] - second[:frames]).mean() * 10 / np.log(10)


def assert_matches_waveform(features, waveform, tolerance_db):
    """Assert a mean error below `tolerance_db`, and that the unaugmented features' error is over twice that."""
    assert (
        compute_distance_db(features, FEATURES(waveform))
        < tolerance_db
        < compute_distance_db(CLEAN, FEATURES(waveform)) / 2
    )


def test_augmenter_is_identity_when_disabled():
    np.testing.assert_allclose(apply_augmentation(), CLEAN, atol=0.02)


@pytest.mark.parametrize("decibels", [-40, 10])
def test_gain_matches_scaled_waveform(decibels):
    assert_matches_waveform(
        apply_augmentation(gain_db=[decibels] * 2), VOICE * 10 ** (decibels / 20), tolerance_db=0.05
    )


@pytest.mark.parametrize("speed", [0.9, 1.1])
def test_speed_change_matches_resampled_waveform(speed):
    waveform = soxr.resample(VOICE, 16_000 * speed, 16_000)
    features = to_features(EFFECTS.warp_frequencies(stretch_time(to_energies(CLEAN), speed), speed))
    assert abs(len(features) - len(FEATURES(waveform))) <= 1
    assert_matches_waveform(features, waveform, tolerance_db=2)


def test_speed_change_scales_duration_and_pitch():
    tone = FEATURES(np.sin(2 * np.pi * 2000 * np.arange(16_000) / 16_000))
    voices = [
        apply_augmentation([tone], s, voice_probability=1, speed_change=0.3, tempo_change=0, warp_change=0)
        for s in (0, 3)
    ]
    for voice in voices:
        assert abs(len(voice) - 100) >= 5
        assert FEATURES.center_frequencies[voice[30].argmax()] == pytest.approx(2000 * 100 / len(voice), rel=0.04)


def test_narrowband_matches_resampled_waveform():
    narrowband = soxr.resample(soxr.resample(VOICE, 16_000, 8000), 8000, 16_000)
    assert_matches_waveform(apply_augmentation(narrowband_probability=1), narrowband, tolerance_db=0.3)


def test_equalizer_matches_filtered_waveform():
    control_gains_db, hertz = np.array([6, -4, 3, 2]), np.fft.rfftfreq(len(VOICE), 1 / 16_000)
    gains = EFFECTS.compute_equalizer_gains(control_gains_db)
    filtered = np.fft.irfft(
        np.fft.rfft(VOICE) * np.interp(hz_to_mel(hertz), hz_to_mel(FEATURES.center_frequencies), gains) ** 0.5
    )
    assert_matches_waveform(to_features(to_energies(CLEAN) * gains), filtered, tolerance_db=0.3)
    assert 1 < compute_distance_db(apply_augmentation(colouring_db=4), CLEAN) < 10


@pytest.mark.parametrize("exponent", [0, 1, 2])
def test_sample_noise_matches_statistics_of_real_noise(exponent):
    simulated = to_features(EFFECTS.sample_noise(1000, exponent, np.random.default_rng(0)))[:, 2:]
    real = FEATURES(make_noise(160_000, 1, exponent))[:, 2:]
    for statistic in (lambda x: x.mean(0), lambda x: x.std(0), lambda x: np.diff(x, axis=0).std(0)):
        np.testing.assert_allclose(statistic(simulated), statistic(real), atol=0.35)


def test_additive_noise_matches_noisy_waveform():
    power = np.mean(VOICE**2)
    assert EFFECTS.compute_power(to_energies(CLEAN)) == pytest.approx(power, rel=0.03)
    added = to_energies(apply_augmentation(noise_probability=1, snr_db=[10, 10])) - to_energies(CLEAN)
    assert EFFECTS.compute_power(added) == pytest.approx(power / 10, rel=0.1)

    simulated = to_features(
        to_energies(CLEAN) + EFFECTS.sample_noise(len(CLEAN), 1, np.random.default_rng(0)) * power / 10
    )
    real, other_real = (FEATURES(VOICE + make_noise(len(VOICE), seed, 1) * (power / 10) ** 0.5) for seed in (1, 2))
    assert compute_distance_db(simulated, real) < 1.1 * compute_distance_db(other_real, real)  # baseline: another seed


def test_reverberation_matches_convolved_waveform():
    def compute_reverberant_features(seed):
        tail = make_noise(8000, seed) * 10 ** (-3 * np.arange(8000) / 8000)
        response = np.concatenate([[1], np.zeros(79), tail / np.linalg.norm(tail)])
        return FEATURES(np.fft.irfft(np.fft.rfft(VOICE, 40_960) * np.fft.rfft(response, 40_960))[: len(VOICE)])

    simulated = apply_augmentation(reverb_probability=1, reverb_seconds=[0.5, 0.5], reverb_db=[0, 0])
    assert (
        compute_distance_db(simulated, compute_reverberant_features(1))
        < 1.2 * compute_distance_db(compute_reverberant_features(2), compute_reverberant_features(1))
        < compute_distance_db(CLEAN, compute_reverberant_features(1))
    )
    np.testing.assert_allclose(simulated.mean(1)[10:], compute_reverberant_features(1).mean(1)[10:], atol=1)


def test_augmenter_concatenates_clips_with_silence():
    features = apply_augmentation(
        [CLEAN, CLEAN], pause_seconds=[0.2, 0.2], silence_probability=1, silence_seconds=[0.1, 0.1]
    )
    assert len(features) == 440
    assert_matches_waveform(features, np.concatenate([np.pad(VOICE, 1600)] * 2), tolerance_db=0.3)


def test_trimming_keeps_margin():
    assert len(apply_augmentation([FEATURES(np.pad(make_noise(1600), 8000))], trim_probability=1)) == 10 + 2 * (1 + 5)


def test_augmenter_returns_background_without_clips():
    np.testing.assert_allclose(apply_augmentation([], min_frames=50), np.full((50, 80), SILENCE_LOG_ENERGY), rtol=1e-6)
    background = apply_augmentation([], min_frames=500, noise_probability=1, snr_db=[20, 20])
    assert EFFECTS.compute_power(to_energies(background)) == pytest.approx(1e-5, rel=0.1)


def test_masks_cover_bands_and_frames_within_limits():
    clean, widths = apply_augmentation(), []
    for seed in range(8):
        settings = {"frequency_masks": 1, "frequency_mask_share": 0.25, "time_masks_per_second": 0.5}
        masked = apply_augmentation(seed=seed, **settings)
        changed = masked != clean
        np.testing.assert_allclose(masked[changed], np.broadcast_to(clean.mean(0), clean.shape)[changed], atol=1e-3)
        assert (changed == changed.all(0) | changed.all(1, keepdims=True)).all()
        widths.append((changed.all(0).sum(), changed.all(1).sum()))
    assert 10 < max(bands for bands, _ in widths) <= 20
    assert 5 < max(frames for _, frames in widths) <= 10


@given(st.lists(st.integers(0, 30), max_size=3), st.integers(0, 60), st.integers(0, 10_000))
def test_augmenter_output_is_finite_and_deterministic(lengths, min_frames, seed):
    clips = [CLEAN[:length] for length in lengths]
    features, repeated = (DEFAULT_AUGMENTER(clips, np.random.default_rng(seed), min_frames) for _ in range(2))
    assert features.dtype == np.float32
    assert len(features) >= max(1, min_frames)
    assert SILENCE_LOG_ENERGY - 1e-3 < features.min() <= features.max() < 5
    np.testing.assert_array_equal(features, repeated)


def test_augment_settings_reject_descending_range():
    with pytest.raises(RnnhubError, match=r"snr_db.*minimum, maximum"):
        AugmentSettings.parse({"snr_db": [30, 10]})
