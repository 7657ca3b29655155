"""Learning from labels, as MAE evaluates an encoder (He et al. 2022): fine-tuning, and the linear probe."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from ocl.model.backbone import Images, Weights
from ocl.model.patches import unit_scale
from ocl.objectives.base import Batch, Context, Objective, Parts
from ocl.objectives.mixing import Mix, erase, smooth_targets

Targets = Float[Array, "batch classes"]
_BATCH_NORM_EPSILON = 1e-6
_BATCH_NORM_MOMENTUM = 0.1


def logits(head: Weights, features: Float[Array, "batch width"]) -> Float[Array, "batch classes"]:
    return jnp.matmul(features, head["kernel"], precision="highest") + head["bias"]


def plain_head(params: Weights) -> dict[str, Any]:
    """The classifier as one linear layer, with a probe's batch norm folded into it."""
    head, norm = params["head"], params.get("batch_norm")
    if norm is None:
        return head
    kernel = head["kernel"] / (norm["variance"][:, None] + _BATCH_NORM_EPSILON) ** 0.5
    return {"kernel": kernel, "bias": head["bias"] - (norm["mean"][:, None] * kernel).sum(axis=0)}


class Classifier(Objective):
    @property
    @abc.abstractmethod
    def pool(self) -> str: ...

    def predict(self, params: Weights, images: Images) -> Array:
        return logits(plain_head(params), self.backbone.embed(params["encoder"], images, self.pool)).argmax(axis=1)

    def _new_head(self, deviation: float) -> dict[str, np.ndarray]:
        rng, shape = np.random.default_rng([self.settings.seed, 0]), (self.backbone.shape.width, self.classes)
        return {"kernel": deviation * rng.standard_normal(shape, np.float32), "bias": np.zeros(shape[1], np.float32)}


class FineTuning(Classifier):
    beta2 = 0.999
    final_rate = 1e-6
    separable = True

    @property
    def pool(self) -> str:
        return self.settings.finetune.pool

    def initial_params(self, encoder: dict[str, np.ndarray] | None = None) -> Parts:
        """The mean of the patches gets a new LayerNorm, in the place of the encoder's last."""
        weights = super().initial_params(encoder)["encoder"]
        if self.pool == "mean":
            ones = np.ones_like(weights["norm.scale"])
            weights = weights | {"norm.scale": ones, "norm.bias": 0 * ones}
        return {"encoder": weights, "head": self._new_head(2e-5)}

    def inputs(self, batch: Batch, key: PRNGKeyArray) -> tuple[Images, Targets]:
        options, (erase_key, mix_key) = self.settings.finetune, jax.random.split(key)
        images, targets = unit_scale(batch.images), smooth_targets(batch.labels, self.classes, options.smoothing)
        if options.erase:
            mean, std = jnp.array(self.backbone.mean), jnp.array(self.backbone.std)
            keys = jax.random.split(erase_key, len(images))
            images = jax.vmap(lambda image, key: erase(image, key, options.erase, mean, std))(images, keys)
        if options.mixup or options.cutmix:
            return Mix.draw(mix_key, images.shape[1], options.mixup, options.cutmix).apply(images, targets)
        return images, targets

    def forward(self, params: Weights, inputs: tuple[Images, Targets], keys: PRNGKeyArray) -> Float[Array, " batch"]:
        images, targets = inputs
        gates = jax.vmap(self.gates)(keys) if self.settings.finetune.drop_path else None
        features = self.backbone.embed(params["encoder"], images, self.pool, gates)
        return optax.softmax_cross_entropy(logits(params["head"], features), targets)

    def gates(self, key: PRNGKeyArray) -> Float[Array, "depth 2"]:
        """Drop path: each branch of each block is left out, with a chance that rises from 0 with its depth."""
        depth = self.backbone.shape.depth
        kept = 1 - np.linspace(0, self.settings.finetune.drop_path, depth, dtype=np.float32)[:, None]
        return jax.random.bernoulli(key, kept, (depth, 2)) / kept

    def rate_scale(self, part: str, name: str) -> float:
        """The rate falls by `layer_decay` with each block below the head, and once more for the embeddings."""
        if part == "head" or name.startswith("norm."):
            return 1.0
        layer = int(name.split(".")[1]) + 1 if name.startswith("blocks.") else 0
        return self.settings.finetune.layer_decay ** (self.backbone.shape.depth + 1 - layer)

    def decays(self, name: str) -> bool:
        return name.endswith("kernel")


class LinearProbe(Classifier):
    """A frozen encoder's CLS, a batch norm without affine terms over the global batch, and one linear layer."""

    optimiser = "lars"

    @property
    def pool(self) -> str:
        return "cls"

    def initial_params(self, encoder: dict[str, np.ndarray] | None = None) -> Parts:
        ones = np.ones(self.backbone.shape.width, np.float32)
        norm = {"mean": 0 * ones, "variance": ones, "batches": np.zeros((), np.float32)}
        return super().initial_params(encoder) | {"batch_norm": norm, "head": self._new_head(0.01)}

    def inputs(self, batch: Batch, key: PRNGKeyArray) -> Batch:
        return batch

    def forward(self, params: Weights, batch: Batch, keys: PRNGKeyArray) -> tuple[Float[Array, "batch width"], Array]:
        return self.backbone.embed(jax.lax.stop_gradient(params["encoder"]), batch.images), batch.labels

    def loss(self, params: Weights, outputs: tuple[Array, Array], context: Context) -> tuple[Float[Array, ""], Parts]:
        (features, labels), norm = outputs, params["batch_norm"]
        normed = (features - features.mean(axis=0)) * jax.lax.rsqrt(features.var(axis=0) + _BATCH_NORM_EPSILON)
        losses = optax.softmax_cross_entropy(logits(params["head"], normed), smooth_targets(labels, self.classes, 0))
        # The first batches are averaged, so that a short run is not scored with the starting values.
        share = jnp.maximum(1 / (norm["batches"] + 1), _BATCH_NORM_MOMENTUM)
        seen = {"mean": features.mean(axis=0), "variance": features.var(axis=0, ddof=1)}
        running = {name: norm[name] + share * (value - norm[name]) for name, value in seen.items()}
        return losses.mean(), {"batch_norm": running | {"batches": norm["batches"] + 1}}

    def rate_scale(self, part: str, name: str) -> float:
        return float(part == "head")
