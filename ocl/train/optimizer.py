"""A run's learning rate and its optimiser, as one Optax chain."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from ocl.config.code import loaded
from ocl.config.schedule import Schedule
from ocl.objectives.base import Objective, Params


def learning_rate(objective: Objective, schedule: Schedule) -> optax.Schedule:
    """A linear warm-up from zero, and then a cosine."""
    peak = schedule.learning_rate
    final = min(objective.final_learning_rate, peak)
    return optax.warmup_cosine_decay_schedule(0.0, peak, schedule.warmup_steps, schedule.steps, final)


def create_optimizer(objective: Objective, schedule: Schedule) -> optax.GradientTransformationExtraArgs:
    """Clips the gradients, applies the optimiser, and scales each weight's rate. Frozen weights get no state."""
    settings, train = objective.settings, objective.settings.train
    optimizer = loaded(settings, "train.optimizer").value if train.optimizer else objective.optimizer

    def decay_mask(params: Params) -> Params:
        return map_weights(lambda part, name, weight: weight.ndim > 0 and objective.decays(part, name), params)

    def scale_rates(updates: Any, params: Any) -> Params:
        return map_weights(lambda part, name, update: objective.rate_scale(part, name) * update, updates)

    chain = optax.chain(
        optax.clip_by_global_norm(train.clip_norm) if train.clip_norm else optax.identity(),
        optimizer(learning_rate=learning_rate(objective, schedule), weight_decay=train.weight_decay, mask=decay_mask),
        optax.stateless(scale_rates),
    )
    frozen = map_weights(lambda part, name, _: not objective.rate_scale(part, name), objective.abstract_params)
    return optax.with_extra_args_support(optax.selective_transform(chain, freeze_mask=frozen))


def trained_only(objective: Objective, tree: Params) -> Params:
    """The tree without the entries of frozen weights."""
    return map_weights(lambda part, name, value: value if objective.rate_scale(part, name) else None, tree)


def map_weights(function: Callable[[str, str, Any], Any], tree: Params) -> Params:
    """Applies `function(part, name, value)` to each entry of a tree that is shaped like the weights."""
    return jax.tree.map_with_path(lambda path, value: function(path[0].key, path[1].key, value), tree)
