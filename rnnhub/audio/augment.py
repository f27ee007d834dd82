"""Random augmentation of voice, room and microphone. It acts on features, so audio is decoded once, not every epoch."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, Field, NonNegativeInt

from rnnhub.audio.effects import (
    SpectralEffects,
    compute_reverb_tail,
    db_to_power,
    stretch_time,
    to_energies,
    to_features,
    trim_silence,
)
from rnnhub.audio.features import FRAME_RATE, LogMel
from rnnhub.audio.samples import MIN_SAMPLING_RATE, SAMPLING_RATE
from rnnhub.utils.settings import Settings

DEFAULT_SPEECH_POWER = 1e-3  # the reference level of the noise in an example without speech


def _check_range(bounds: list[float]) -> list[float]:
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise ValueError("it must be [minimum, maximum]")
    return bounds


Probability = Annotated[float, Field(ge=0, le=1)]
RelativeChange = Annotated[float, Field(ge=0, le=0.5)]
DecibelRange = Annotated[list[Annotated[float, Field(ge=-100, le=100)]], AfterValidator(_check_range)]
SecondsRange = Annotated[list[Annotated[float, Field(ge=0, le=10)]], AfterValidator(_check_range)]


class AugmentSettings(Settings):
    """The probabilities and ranges of the augmentations. A value is sampled uniformly from each [minimum, maximum]."""

    trim_probability: Probability = Field(
        0.0, description="The probability of trimming a clip's ends that are 35 dB below its peak, with a 50 ms margin."
    )
    pause_seconds: SecondsRange = Field([0.0, 0.4], description="The silence between concatenated clips, in seconds.")
    narrowband_probability: Probability = Field(
        0.2, description="The probability of removing the frequencies that a recording at `narrowband_rate` lacks."
    )
    narrowband_rate: Annotated[int, Field(ge=MIN_SAMPLING_RATE, le=SAMPLING_RATE)] = Field(
        8000, description="The simulated sampling rate, in hertz."
    )
    voice_probability: Probability = Field(
        0.8, description="The probability of applying `speed_change`, `tempo_change` and `warp_change`."
    )
    speed_change: RelativeChange = Field(0.1, description="The maximum relative change of tempo and pitch together.")
    tempo_change: RelativeChange = Field(0.1, description="The maximum relative change of tempo alone.")
    warp_change: RelativeChange = Field(0.05, description="The maximum relative change of frequencies alone.")
    silence_probability: Probability = Field(0.5, description="The probability of padding each end with silence.")
    silence_seconds: SecondsRange = Field([0.0, 0.3], description="The duration of that padding, in seconds.")
    reverb_probability: Probability = Field(0.2, description="The probability of adding reverberation.")
    reverb_seconds: SecondsRange = Field(
        [0.1, 0.6], description="The time in which the reverberation decays by 60 dB, in seconds."
    )
    reverb_db: DecibelRange = Field(
        [-20.0, 0.0], description="The reverberation's energy relative to the direct sound's, in decibels."
    )
    noise_probability: Probability = Field(
        0.5, description="The probability of adding stationary noise, with a spectrum between white and brown."
    )
    snr_db: DecibelRange = Field([10.0, 40.0], description="The signal-to-noise ratio, in decibels.")
    colouring_db: Annotated[float, Field(ge=0, le=20)] = Field(
        2.0, description="The standard deviation of a random microphone response's tilt and three ripples, in decibels."
    )
    gain_db: DecibelRange = Field([-15.0, 10.0], description="The overall gain, in decibels.")
    frequency_masks: NonNegativeInt = Field(
        2, description="The number of SpecAugment frequency masks, which are filled with each bin's mean."
    )
    frequency_mask_share: Probability = Field(
        0.15, description="The maximum width of a frequency mask, as a fraction of the bins."
    )
    time_masks_per_second: Annotated[float, Field(ge=0, le=FRAME_RATE)] = Field(
        1.0, description="The number of SpecAugment time masks per second of audio."
    )
    time_mask_seconds: Annotated[float, Field(ge=0, le=10)] = Field(
        0.1, description="The maximum duration of a time mask in seconds, further limited to a fifth of the speech."
    )


class Augmenter:
    """The augmentations in `settings`, for the features that `features` computes."""

    def __init__(self, settings: AugmentSettings, features: LogMel) -> None:
        self.settings, self.bin_count, self.effects = settings, features.bin_count, SpectralEffects(features)
        self._narrowband_gains = self.effects.compute_lowpass_gains(settings.narrowband_rate)

    def __call__(self, clips: Sequence[np.ndarray], rng: np.random.Generator, min_frames: int = 1) -> np.ndarray:
        """Concatenate `clips` and augment the result.

        Args:
            clips: Log-mel features, each of shape (frames, bins). With none, the result is only background.
            rng: The source of all randomness.
            min_frames: The minimum length, such as a transcript's CTC alignment needs. Silence pads the result to it.

        Returns:
            Float32 log-mel features of shape (frames, bins).
        """
        settings = self.settings
        speech = self._concatenate_clips(clips, rng)
        # Filter before the voice perturbation, so that the cutoff moves as it would in a narrowband recording.
        if is_narrowband := rng.random() < settings.narrowband_probability:
            speech *= self._narrowband_gains
        if rng.random() < settings.voice_probability:
            speech = self._perturb_voice(speech, rng)
        energies = self._pad_with_silence(speech, min_frames, rng)
        if rng.random() < settings.reverb_probability and (seconds := _sample_uniform(settings.reverb_seconds, rng)):
            fluctuations = self.effects.sample_noise(len(energies), 0, rng)  # reflections add at random phases
            reverb_gain = db_to_power(_sample_uniform(settings.reverb_db, rng))
            energies += compute_reverb_tail(energies, seconds) * fluctuations * reverb_gain
        if rng.random() < settings.noise_probability:
            power = self.effects.compute_power(speech) or DEFAULT_SPEECH_POWER
            level = power * db_to_power(-_sample_uniform(settings.snr_db, rng))
            # If narrowband speech always had wideband noise, that would reveal which clips were augmented.
            band = self._narrowband_gains if is_narrowband and rng.random() < 0.5 else 1
            energies += self.effects.sample_noise(len(energies), rng.uniform(0, 2), rng) * (level * band)
        equalizer_gains = self.effects.compute_equalizer_gains(rng.normal(0, settings.colouring_db, 4))
        energies *= equalizer_gains * db_to_power(_sample_uniform(settings.gain_db, rng))
        return self._apply_masks(to_features(energies), len(speech), rng)

    def _concatenate_clips(self, clips: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        pieces = []
        for index, clip in enumerate(clips):
            if index:
                pieces.append(self._make_silence(_sample_frame_count(self.settings.pause_seconds, rng)))
            energies = to_energies(clip)
            pieces.append(trim_silence(energies) if rng.random() < self.settings.trim_probability else energies)
        return np.concatenate(pieces or [self._make_silence(0)])

    def _perturb_voice(self, speech: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        changes = self.settings.speed_change, self.settings.tempo_change, self.settings.warp_change
        speed, tempo, warp = (rng.uniform(1 - change, 1 + change) for change in changes)
        return self.effects.warp_frequencies(stretch_time(speech, speed * tempo), speed * warp)

    def _pad_with_silence(self, speech: np.ndarray, min_frames: int, rng: np.random.Generator) -> np.ndarray:
        settings = self.settings
        before, after = (
            _sample_frame_count(settings.silence_seconds, rng) if rng.random() < settings.silence_probability else 0
            for _ in range(2)
        )
        missing_count = max(0, max(1, min_frames) - before - len(speech) - after)
        return np.pad(speech, [(before + missing_count // 2, after + (missing_count + 1) // 2), (0, 0)])

    def _make_silence(self, frame_count: int) -> np.ndarray:
        return np.zeros((frame_count, self.bin_count), np.float32)

    def _apply_masks(self, features: np.ndarray, speech_frames: int, rng: np.random.Generator) -> np.ndarray:
        """Apply SpecAugment (Park et al. 2019) without time warping. Masks are filled with each bin's mean."""
        settings, mean = self.settings, np.einsum("tb->b", features) / len(features)
        for _ in range(settings.frequency_masks):
            bands = _sample_slice(self.bin_count, round(settings.frequency_mask_share * self.bin_count), rng)
            features[:, bands] = mean[bands]
        # The limit of a fifth keeps a mask from covering a whole short word.
        max_width = min(round(settings.time_mask_seconds * FRAME_RATE), speech_frames // 5)
        for _ in range(int(settings.time_masks_per_second * len(features) / FRAME_RATE + rng.random())):
            features[_sample_slice(len(features), max_width, rng)] = mean
        return features


def _sample_uniform(bounds: list[float], rng: np.random.Generator) -> float:
    return rng.uniform(bounds[0], bounds[1])


def _sample_frame_count(seconds: list[float], rng: np.random.Generator) -> int:
    return round(_sample_uniform(seconds, rng) * FRAME_RATE)


def _sample_slice(length: int, max_width: int, rng: np.random.Generator) -> slice:
    width = int(rng.random() * (max_width + 1))
    start = int(rng.random() * (length - width + 1))
    return slice(start, start + width)
