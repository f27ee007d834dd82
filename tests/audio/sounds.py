"""Synthetic waveforms and audio files."""

import io

import numpy as np
import soundfile

FORMATS = [("WAV", "PCM_16"), ("WAV", "FLOAT"), ("FLAC", None), ("OGG", "VORBIS"), ("OGG", "OPUS"), ("MP3", None)]


def make_tone(seconds=0.5, rate=16_000, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def make_noise(samples, seed=0, exponent=0):
    """Return unit-power noise whose spectral density falls as frequency ** -exponent above 100 Hz."""
    spectrum = np.fft.rfft(np.random.default_rng(seed).standard_normal(samples))
    shaped = np.fft.irfft(spectrum * np.maximum(np.fft.rfftfreq(samples, 1 / 16_000), 100) ** (-exponent / 2), samples)
    return (shaped / shaped.std()).astype(np.float32)


def make_syllables(seconds=2):
    """Return a voiced signal with varying pitch and four formants, amplitude-modulated at 5 Hz."""
    time = np.arange(seconds * 16_000) / 16_000
    phase = np.cumsum(140 + 30 * np.sin(2 * np.pi * time)) / 16_000
    source = np.diff(np.floor(phase), prepend=0) + 0.01 * make_noise(len(time))
    hertz = np.fft.rfftfreq(len(time), 1 / 16_000)
    tract = 0.01 + sum(np.exp(-(((hertz - peak) / (peak / 7)) ** 2)) for peak in (600, 1700, 3000, 5500))
    return (np.fft.irfft(np.fft.rfft(source) * tract) * (0.02 + np.sin(5 * np.pi * time) ** 4)).astype(np.float32)


def encode_audio(samples, rate=16_000, format="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()


def make_flac_with_declared_length(length, samples):
    """Return a FLAC file whose header declares `length` samples; 0 means unknown."""
    file = encode_audio(samples, format="FLAC")
    return file[:22] + length.to_bytes(4) + file[26:]
