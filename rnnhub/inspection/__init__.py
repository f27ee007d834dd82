"""The functions behind `rnnhub inspect`. Each returns arrays, and `draw` plots any of their results."""

from rnnhub.inspection.activations import gates
from rnnhub.inspection.drawing import draw
from rnnhub.inspection.frequencies import zipf
from rnnhub.inspection.gradient_flow import gradients, model_gradients
from rnnhub.inspection.heat_maps import attention, transitions
from rnnhub.inspection.landscape import cliff, surface

__all__ = ["attention", "cliff", "draw", "gates", "gradients", "model_gradients", "surface", "transitions", "zipf"]
