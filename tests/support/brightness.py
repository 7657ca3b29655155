"""The smallest useful objective, for tests of how a job of several processes starts, stops and fails.

Each process of such a job compiles the step for itself, and this step compiles several times faster than OCL's.
"""

import ocl
from ocl.objectives import Pass


class Brightness(ocl.Objective):
    """Fits the encoder's last bias to the brightness of each image. All other weights are frozen."""

    def forward(self, params, state, batch, keys):
        return (batch.images.mean(axis=(1, 2, 3)) / 255 - params["encoder"]["norm.bias"].mean()) ** 2

    def passes(self):
        return [Pass(count=1, patches=0)]

    def rate_scale(self, part, name):
        return float(name == "norm.bias")
