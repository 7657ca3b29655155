"""What the training step asks of an objective."""

import abc
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ocl.config.settings import Settings
from ocl.model.backbone import Backbone, Images, Weights

Parts = dict[str, dict[str, Any]]  # weights by part and name. The part named `encoder` is what a run is for.


class Batch(NamedTuple):
    images: Images
    labels: Int[Array, " batch"]


class Context(NamedTuple):
    """When and where a loss is taken."""

    progress: Float[Array, ""] | float = 0.0  # from 0 at the first step to 1 at the last
    mesh: Mesh | None = None  # the devices that share the batch's rows


@dataclass(frozen=True)
class Objective(abc.ABC):
    settings: Settings
    backbone: Backbone
    classes: int = 0

    optimiser: ClassVar[str] = "adamw"
    beta2: ClassVar[float] = 0.95
    final_rate: ClassVar[float] = 0.0
    separable: ClassVar[bool] = False  # `forward` gives each example's own loss, and `loss` is their mean

    def initial_params(self, encoder: dict[str, np.ndarray] | None = None) -> Parts:
        """`encoder` is the weights that `init=` names."""
        return {"encoder": encoder or self.backbone.initial_weights(self.settings.seed)}

    def inputs(self, batch: Batch, key: PRNGKeyArray) -> Any:
        """What `forward` gets, a row for each example. Anything that mixes examples belongs here."""
        return batch.images

    @abc.abstractmethod
    def forward(self, params: Weights, inputs: Any, keys: PRNGKeyArray, /) -> Any:
        """The work on each example alone. Every device runs it on its own rows."""

    def loss(self, params: Weights, outputs: Any, context: Context, /) -> tuple[Float[Array, ""], Parts]:
        """The loss of the global batch, and new values for any parts that are measured and not learned."""
        return outputs.mean(), {}

    def rate_scale(self, part: str, name: str) -> float:
        """A weight's share of the learning rate. 0 freezes it."""
        return 1.0

    def decays(self, name: str) -> bool:
        return not name.endswith(("bias", "scale"))
