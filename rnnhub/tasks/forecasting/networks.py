"""The single-pass forecasting networks, which map (series, window, width) to (series, horizon, width)."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rnnhub.models.backbone import Backbone
from rnnhub.nn.linear import Linear
from rnnhub.nn.regularizers import apply_dropout
from rnnhub.nn.stack import State, unpack_state
from rnnhub.tasks.forecasting.config import ForecastingConfig


class FixedWindow(nn.Module):
    """Autoregression on the window's values: linear, or an MLP."""

    def __init__(self, config: ForecastingConfig) -> None:
        super().__init__()
        self.config = config
        hidden = [config.hidden_size] * config.num_layers if config.kind == "mlp" else []
        sizes = [config.window * config.width, *hidden, config.horizon * config.width]
        self.layers = nn.ModuleList(itertools.starmap(Linear, itertools.pairwise(sizes)))
        for weight in self.layers[-1].parameters():  # the initial forecast is the naive one
            nn.init.zeros_(weight)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        for layer in self.layers[:-1]:
            x = apply_dropout(layer(x).relu(), self.config.dropout, self.training)
        return self.layers[-1](x).unflatten(1, (self.config.horizon, self.config.width))


class SegmentEncoder(nn.Module):
    """A backbone whose step is `segment` values of the series, which shortens a long window."""

    def __init__(self, config: ForecastingConfig) -> None:
        super().__init__()
        self.segment, size = config.segment, config.hidden_size
        self.projection = Linear(config.segment * config.width, size)
        self.rnn = Backbone.from_config(config, size)

    def split_segments(self, x: Tensor) -> Tensor:
        """Reshape (series, time, width) to (series, segments, segment * width), left-padding with the first value."""
        x = torch.cat([x[:, :1].expand(-1, -x.shape[1] % self.segment, -1), x], 1)
        return x.unflatten(1, (x.shape[1] // self.segment, self.segment)).flatten(2)

    def forward(self, x: Tensor) -> tuple[Tensor, State]:
        return self.rnn(F.relu(self.projection(self.split_segments(x))))


class SegmentRnn(nn.Module):
    """SegRNN (Lin et al. 2023), with any cell.

    Each future segment is one more step from the window's final state, whose input embeds the segment's position and
    column. No forecast is fed back, so errors do not compound.
    """

    def __init__(self, config: ForecastingConfig) -> None:
        super().__init__()
        self.config, size = config, config.hidden_size
        self.reader = SegmentEncoder(config)
        self.positions = nn.Parameter(torch.empty(config.horizon_segments, size))
        self.columns = nn.Parameter(torch.empty(len(config.columns) // config.width, size))
        self.head = Linear(size, config.segment * config.width)
        if not self.positions.is_meta:  # sampling on the meta device would import torch's compiler
            self.positions.data.normal_(std=0.7)
            self.columns.data.normal_(std=0.7).sub_(self.columns.data.mean(0))  # zeros for a single column

    def forward(self, x: Tensor) -> Tensor:
        config, (_, state) = self.config, self.reader(x)
        segment_count = config.horizon_segments
        states = [tensor.repeat_interleave(segment_count, 1) for tensor in unpack_state(state)]
        queries = (self.columns[:, None] + self.positions).flatten(0, 1).repeat(x.shape[0] // len(self.columns), 1)
        output, _ = self.reader.rnn(queries[:, None], None, tuple(states))
        values = self.head(apply_dropout(output, config.dropout, self.training))
        return values.view(x.shape[0], segment_count * config.segment, config.width)[:, : config.horizon]
