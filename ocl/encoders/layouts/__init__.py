"""The layouts that PyTorch's libraries load, by name."""

from ocl.encoders.layouts.base import Layout
from ocl.encoders.layouts.mae import MAE
from ocl.encoders.layouts.timm import Timm
from ocl.encoders.layouts.transformers import Transformers

LAYOUTS: dict[str, Layout] = {"timm": Timm(), "transformers": Transformers(), "mae": MAE()}
