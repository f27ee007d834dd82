"""The latent autoregressive model: z_t ~ p(z_t | z_t-1, x_t-1) and x_t ~ p(x_t | z_t, x_t-1), both Gaussian.

Each x_t is a segment of the series, and a backbone encodes the window into z_0. Training maximizes the ELBO of
log p(future | window), with the filter q(z_t | z_t-1, x_t-1, x_t).
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

from rnnhub.kernels.transfer import to_device
from rnnhub.nn.regularizers import apply_dropout
from rnnhub.tasks.forecasting.config import ForecastingConfig
from rnnhub.tasks.forecasting.networks import SegmentEncoder

MIN_SCALE = 1e-3  # a constant run of values would otherwise have infinite likelihood
SCALE_SHIFT = 2.0  # small initial noise lets z retain the window's information


class Gaussian(nn.Module):
    """A conditional Gaussian whose mean is a given mean plus a learned offset."""

    def __init__(self, input_size: int, hidden: int, size: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(input_size, hidden), nn.Tanh(), nn.Linear(hidden, 2 * size))

    def forward(self, mean: Tensor, *conditions: Tensor) -> Normal:
        mean_offset, scale = self.layers(torch.cat(conditions, -1)).float().chunk(2, -1)
        return Normal(mean + mean_offset, F.softplus(scale - SCALE_SHIFT) + MIN_SCALE, validate_args=False)


class LatentAutoregression(nn.Module):
    def __init__(self, config: ForecastingConfig) -> None:
        super().__init__()
        self.config = config
        hidden, latent, values = config.hidden_size, config.latent_size, config.segment * config.width
        self.reader = SegmentEncoder(config)
        self.start = nn.Linear(hidden, latent)
        self.transition = Gaussian(latent + values, hidden, latent)
        self.emission = Gaussian(latent + values, hidden, values)
        self.filter = Gaussian(latent + 3 * values, hidden, latent)

    def compute_negative_elbo(self, x: Tensor, future: Tensor, noise: Tensor | None = None) -> Tensor:
        """Sum the negative ELBO, in nats. A missing value adds no term, and is imputed by the emission's mean.

        Args:
            x: (series, window, width)
            future: (series, horizon, width), with NaN for missing values.
            noise: (horizon segments, series or 1, latent_size), standard normal. If None, it is sampled in training,
                and otherwise fixed and shared by all series.
        """
        config, (z, previous) = self.config, self._encode_window(x)
        if noise is None:
            shape = config.horizon_segments, len(x) if self.training else 1, config.latent_size
            noise = torch.randn(shape, device=x.device) if self.training else _sample_seeded_noise(shape, 0, x.device)
        future = F.pad(future, (0, 0, 0, -config.horizon % config.segment), value=torch.nan)
        total = z.new_zeros(())
        for segment, step_noise in zip(self.reader.split_segments(future).unbind(1), noise, strict=True):
            observed, values = ~segment.isnan(), segment.nan_to_num(0)
            prior = self.transition(z, z, previous)
            posterior = self.filter(prior.mean, z, previous, values, observed)
            z = posterior.mean + posterior.stddev * step_noise
            emitted = self._compute_emission(z, previous)
            total = total + kl_divergence(posterior, prior).sum() - emitted.log_prob(values).where(observed, 0).sum()
            previous = values.where(observed, emitted.mean.detach())
        return total

    def sample(self, x: Tensor, count: int, seed: int = 0, share_noise: bool = True) -> Tensor:
        """Sample paths (count, series, horizon, width). With `share_noise`, they do not depend on the batch."""
        config = self.config
        z, previous = (each.expand(count, -1, -1) for each in self._encode_window(x))
        sizes = [z.shape[2], previous.shape[2]]
        shape = config.horizon_segments, -(-count // 2), 1 if share_noise else len(x), sum(sizes)
        noise = _sample_seeded_noise(shape, seed, x.device)
        path = []
        for step_noise in torch.cat([noise, -noise], 1)[:, :count]:  # antithetic pairs reduce the mean's variance
            latent_noise, value_noise = step_noise.split(sizes, -1)
            prior = self.transition(z, z, previous)
            z = prior.mean + prior.stddev * latent_noise
            emitted = self._compute_emission(z, previous)
            path.append(previous := emitted.mean + emitted.stddev * value_noise)
        return torch.cat(path, 2).unflatten(2, (-1, config.width))[:, :, : config.horizon]

    def _encode_window(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return z_0 and x_0."""
        summary = apply_dropout(self.reader(x)[0][:, -1], self.config.dropout, self.training)
        return self.start(summary).float(), self.reader.split_segments(x)[:, -1]

    def _compute_emission(self, z: Tensor, previous: Tensor) -> Normal:
        return self.emission(previous[..., -self.config.width :].tile(self.config.segment), z, previous)


def _sample_seeded_noise(shape: tuple[int, ...], seed: int, device: torch.device) -> Tensor:
    """Sample noise that is the same on every device, without using the global generator."""
    return to_device(torch.randn(shape, generator=torch.Generator().manual_seed(seed)), device)
