"""How a ViT is computed: its dtype and its kernels."""

import os
from typing import NamedTuple

from ocl.config.settings import Settings

# With this variable set to 1, a CPU emulates the Pallas kernels. That is slow, and serves tests and rehearsals.
INTERPRET_VARIABLE = "OCL_INTERPRET_KERNELS"
WIDEST_PALLAS_NORM = 8192


class Compute(NamedTuple):
    """How a ViT is computed. Only `dtype` changes more than the rounding.

    Attributes:
        dtype: The dtype of the activations. Weights are float32 in any case.
        attention: The kernel for sequences that are short enough for ocl's own: xla, cudnn or pallas.
        long_attention: The kernel for all other sequences: xla or cudnn.
        fusions: The kernels for LayerNorm and the MLP: xla, pallas or pallas_matmul.
        remat: Whether the backward pass computes each block again from its input.
        interpret: Whether the Pallas kernels are emulated.
        cudnn_stand_in: Whether a kernel that computes nothing replaces cuDNN's, which cannot compile without a GPU.
    """

    dtype: str = "float32"
    attention: str = "xla"
    long_attention: str = "xla"
    fusions: str = "xla"
    remat: bool = False
    interpret: bool = False
    cudnn_stand_in: bool = False

    @classmethod
    def of(cls, settings: Settings) -> "Compute":
        """Whatever the settings leave automatic is plain JAX in float32."""
        model = settings.model
        return cls(
            model.dtype or "float32",
            model.attention or "xla",
            model.long_attention or "xla",
            model.fusions or "xla",
            settings.train.remat,
            interprets_kernels(),
        )

    def attention_for(self, tokens: int, head_size: int) -> str:
        """The attention kernel for a sequence of this length."""
        return self.attention if is_short(tokens, head_size, self.dtype) else self.long_attention

    def padded_length(self, tokens: int, head_size: int) -> int:
        """cuDNN's attention trains only on an even number of tokens."""
        return tokens + tokens % 2 if self.attention_for(tokens, head_size) == "cudnn" else tokens


def is_short(tokens: int, head_size: int, dtype: str) -> bool:
    """Whether ocl's attention kernel takes this sequence.

    Its backward pass must stay in an H100's registers, and in the 99 KiB of shared memory that every GPU from Ampere
    on gives a program. At 197 tokens, each thread would spill about 2 KB.
    """
    if dtype == "float32":
        return tokens <= 64 and head_size <= 64
    return (tokens <= 96 and head_size <= 64) or (tokens <= 64 and head_size <= 128)


def interprets_kernels() -> bool:
    """Whether a CPU emulates the Pallas kernels."""
    return os.environ.get(INTERPRET_VARIABLE) == "1"
