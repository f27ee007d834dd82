"""Neural network layers: recurrent layers and their cells, the CRF, pooling, attention and losses."""

from rnnhub.kernels.precision import int8
from rnnhub.nn.cells import list_cells, register_cell
from rnnhub.nn.crf import CRF
from rnnhub.nn.hierarchy import Hierarchy, fixed_segments
from rnnhub.nn.pooling import Pooling
from rnnhub.nn.recurrent import Recurrent
from rnnhub.nn.recursive import Recursive
from rnnhub.nn.torch_layers import GRU, LSTM, RNN
from rnnhub.utils.parallel.quota import apply_cpu_quota

apply_cpu_quota()

__all__ = [
    "CRF",
    "GRU",
    "LSTM",
    "RNN",
    "Hierarchy",
    "Pooling",
    "Recurrent",
    "Recursive",
    "fixed_segments",
    "int8",
    "list_cells",
    "register_cell",
]
