"""Audio decoding, resampling, log-mel features and augmentation."""
