"""A linear layer over tokens."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float


class Linear(nnx.Linear):
    """Flax's linear layer on one matrix of tokens. Over two batch axes, XLA's CPU code is much slower."""

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:  # type: ignore[override]
        return super().__call__(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)

    def weights(self) -> tuple[Float[Array, "inputs outputs"], Float[Array, " outputs"]]:
        """The matrix in the dtype of the computation, and the float32 bias, for a kernel that applies them itself."""
        assert self.bias is not None
        return self.kernel[...].astype(self.dtype), self.bias[...]


def precision(dtype: jax.typing.DTypeLike) -> str:
    """The precision of a product. Accelerators round float32 inputs to fewer bits unless they are told not to."""
    return "highest" if jnp.dtype(dtype) == jnp.float32 else "default"
