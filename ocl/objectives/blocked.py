"""The T-SP loss a few rows at a time, so that no device holds the batch x batch matrix."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from ocl.objectives.tsp import Kappa, tsp_logits, unit


def blocked_tsp_loss(
    pairs: Float[Array, "batch 2 width"], kappa: Kappa, temperature: float, group: int, block: int, mesh: Mesh
) -> Float[Array, ""]:
    """The mean of `tsp_loss` over groups of consecutive pairs.

    Each device gathers all the embeddings, and scores its own against them, `block` at a time. The matrix's columns
    are the rows of its transpose, so each view's cross-entropy is whole on the device that holds that view.
    """
    rows = PartitionSpec(mesh.axis_names)

    def on_device(own: Float[Array, "rows 2 width"], numbers: Int[Array, " rows"], kappa: Kappa) -> Array:
        own = unit(own)
        everyone, columns = jax.lax.all_gather(own, mesh.axis_names, tiled=True), jnp.arange(len(pairs))

        @jax.checkpoint  # or the backward pass would keep every block
        def row_loss(row: tuple[Float[Array, "2 width"], Int[Array, ""]]) -> Float[Array, ""]:
            (a, b), number = row
            sides = (a, everyone[:, 1]), (b, everyone[:, 0])
            logits = jnp.concatenate([tsp_logits(view[None], others, kappa, temperature) for view, others in sides])
            totals = jax.nn.logsumexp(logits, axis=1, where=columns // group == number // group)
            return jnp.mean(totals - logits.sum(axis=1, where=columns == number))

        return jax.lax.map(row_loss, (own, numbers), batch_size=min(block, len(own)))

    specs = rows, rows, PartitionSpec()
    losses = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False)
    return losses(pairs, jnp.arange(len(pairs)), jnp.float32(kappa)).mean()
