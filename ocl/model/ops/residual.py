"""The two ends of a residual branch: its LayerNorm, and its addition to the skip connection."""

from flax import nnx
from jaxtyping import Array, Float

from ocl.model.compute import WIDEST_PALLAS_NORM, Compute

Tokens = Float[Array, "batch tokens width"]


def pre_norm(x: Tokens, norm: nnx.LayerNorm, compute: Compute) -> tuple[Tokens, Tokens]:
    """Returns `x` for the skip connection, and `norm(x)` for the branch.

    Because it returns both, a kernel can add their two gradients in the same pass as the norm's own.
    """
    if compute.fusions == "xla" or x.shape[-1] > WIDEST_PALLAS_NORM:
        return x, norm(x)
    from ocl.model.ops.pallas.norm import skip_and_norm

    assert norm.scale is not None and norm.bias is not None
    rows = x.reshape(-1, x.shape[-1])
    skip, normed = skip_and_norm(
        rows, norm.scale[...], norm.bias[...], epsilon=norm.epsilon, interpret=compute.interpret
    )
    return skip.reshape(x.shape), normed.reshape(x.shape)


def add(x: Tokens, branch: Tokens) -> Tokens:
    """Returns `x + branch`.

    XLA folds this sum into the branch's last product. Unless both are plain matrices, it first makes a copy of `x`.
    """
    width = x.shape[-1]
    return (x.reshape(-1, width) + branch.reshape(-1, width)).reshape(x.shape)
