"""One weight's update. Each optimiser returns the direction to move against, and its two moments."""

from collections.abc import Callable

import jax.numpy as jnp
import optax
from jaxtyping import Array, Int

from ocl.objectives.base import Objective

Moments = tuple[Array, Array]
Optimiser = Callable[[Objective, Array, Array, Moments, Int[Array, ""], float], tuple[Array, Moments]]

_MOMENTUM = 0.9
_TRUST = 0.001


def adamw(
    objective: Objective, weight: Array, gradient: Array, moments: Moments, step: Int[Array, ""], decay: float
) -> tuple[Array, Moments]:
    adam = optax.scale_by_adam(b1=_MOMENTUM, b2=objective.beta2)
    direction, state = adam.update(gradient, optax.ScaleByAdamState(step, *moments))
    return direction + decay * weight if decay else direction, (state.mu, state.nu)


def lars(
    objective: Objective, weight: Array, gradient: Array, moments: Moments, step: Int[Array, ""], decay: float
) -> tuple[Array, Moments]:
    """LARS as MAE has it: a bias gets plain momentum, and the rate applies after the momentum."""
    if weight.ndim > 1:
        trust = optax.scale_by_trust_ratio(trust_coefficient=_TRUST)
        gradient, _ = trust.update(gradient + decay * weight, trust.init(weight), weight)
    direction = _MOMENTUM * moments[0] + jnp.asarray(gradient)
    return direction, (direction, moments[1])


OPTIMISERS: dict[str, Optimiser] = {"adamw": adamw, "lars": lars}
