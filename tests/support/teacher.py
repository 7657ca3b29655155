"""An objective as a user would write one: from scratch, with Flax modules of its own and a moving-average teacher."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import ocl
from ocl.objectives import Masked, Pass, l2_normalize


class Layer(nnx.Module):
    """Its names are those that ocl's own blocks use."""

    def __init__(self, width, rngs):
        self.attn, self.mlp = (nnx.Dict(proj=nnx.Linear(width, width, rngs=rngs)) for _ in range(2))
        self.gain = nnx.Param(jnp.full(width, 0.5))

    def __call__(self, x):
        return x + self.gain[...] * self.mlp["proj"](nnx.gelu(self.attn["proj"](x)))


class Predictor(nnx.Module):
    def __init__(self, width, rngs):
        self.blocks = nnx.List([Layer(width, rngs)])

    def __call__(self, x):
        return self.blocks[0](x)


class MeanTeacher(Masked):
    momentum: float = ocl.setting(0.9, "The share of the teacher that each step keeps.", at_least=0, below=1)

    def modules(self, rngs):
        return {"predictor": Predictor(self.settings.model.width, rngs)}

    def init_state(self, params):
        return {
            "teacher": params["encoder"],
            "visits": jnp.zeros(self.num_examples, jnp.int32),
            "key": jax.random.key(1),
            "queue": jnp.zeros((0, 4)),
        }

    def forward(self, params, state, batch, keys):
        visible = self.patch_order(keys)[:, None, : self.view_patches]
        student = self.module("predictor", params)(self.encoder.embed_views(params["encoder"], batch.images, visible))
        teacher = self.encoder.embed(state["teacher"], batch.images)
        return {"student": student[:, 0], "teacher": teacher, "indices": batch.indices}

    def loss(self, params, state, outputs, context):
        targets = l2_normalize(outputs["teacher"] - outputs["teacher"].mean(axis=0))
        cosines = (l2_normalize(outputs["student"]) * targets).sum(axis=1)
        return 1 - cosines.mean(), {"cosine": cosines, "noise": jax.random.uniform(state["key"])}

    def update_state(self, params, state, outputs, context):
        return {
            "teacher": optax.incremental_update(params["encoder"], state["teacher"], 1 - self.momentum),
            "visits": state["visits"].at[outputs["indices"]].add(1),
            "key": jax.random.split(state["key"])[0],
            "queue": state["queue"],
        }

    def passes(self):
        return [Pass(1, self.view_patches), Pass(1, self.settings.patches, trained=False)]
