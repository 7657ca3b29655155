"""Checks each Pallas kernel against its twin on an NVIDIA GPU, and times the two in one run.

    python benchmarks/kernels.py                      the shapes of ViT-B/16 and ViT-L/16
    python benchmarks/kernels.py cifar10 mae --dtype float32
    python benchmarks/kernels.py tiny --interpret     a rehearsal on any device, whose times mean nothing

A time is one forward and one backward pass. An error is the largest difference from the twin in float32, relative to
the tensor's largest value. The exit status is 1 if any kernel is wrong. A kernel may become the default once it is
right and fastest here, and `benchmarks/step.py` is faster with its setting too: XLA can fuse a twin with its
neighbours, which this does not show.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ocl.config.settings import NORM_EPSILON
from ocl.model.attention import fused_attention
from ocl.model.kernels.attention import fits, packed_attention, packed_attention_twin
from ocl.model.kernels.gelu import bias_gelu, bias_gelu_twin
from ocl.model.kernels.norm import add_norm, add_norm_twin
from ocl.model.shape import MLP_RATIO, padded_length

Result = dict[str, Any]
ROUNDS = 5
TOLERANCE = {"float32": 1e-5, "bfloat16": 2e-2}


class Shape(NamedTuple):
    views: int
    tokens: int
    width: int
    heads: int


SHAPES = {
    "vit_b16": Shape(1024, 69, 768, 12),  # both views of 512 images
    "vit_l16": Shape(512, 59, 1024, 16),
    "mae": Shape(512, 50, 768, 12),
    "cifar10": Shape(1024, 23, 192, 3),
    "tiny": Shape(2, 5, 24, 2),
}


class Side(NamedTuple):
    function: Callable[..., Any]
    arrays: Sequence[Array]


class Case(NamedTuple):
    name: str
    tensors: str  # the outputs, and then the gradients
    sides: dict[str, Side]


def cudnn_attention(
    qkv: Float[Array, "batch tokens 3*width"], bias: Float[Array, " 3*width"], heads: int, length: int
) -> Float[Array, "batch tokens width"]:
    parts = jnp.split(qkv + bias.astype(qkv.dtype), 3, axis=-1)
    query, key, value = (part.reshape(*qkv.shape[:2], heads, -1) for part in parts)
    return fused_attention(query, key, value, length).reshape(*qkv.shape[:2], -1)


def cases(shape: Shape, dtype: str, interpret: bool) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    views, tokens, width, heads = shape
    rows = views * tokens

    def normal(*sizes: int) -> Array:
        """Vectors are weights, and so float32."""
        return jnp.asarray(rng.standard_normal(sizes, np.float32), dtype if len(sizes) > 1 else "float32")

    def pair(kernel: Callable[..., Any], twin: Callable[..., Any], *arrays: Array, **options: Any) -> dict[str, Side]:
        return {
            "kernel": Side(partial(kernel, interpret=interpret, **options), arrays),
            "twin": Side(partial(twin, **options), arrays),
        }

    if fits(tokens, width // heads, dtype):
        qkv, bias = normal(views, tokens, 3 * width), normal(3 * width)
        sides = pair(packed_attention, packed_attention_twin, qkv, bias, heads=heads, length=tokens)
        if dtype == "bfloat16" and not interpret:
            # The model pads once for all its blocks, so that is not timed.
            padded = jnp.pad(qkv, ((0, 0), (0, padded_length(tokens, "cudnn") - tokens), (0, 0)))
            sides["cudnn"] = Side(partial(cudnn_attention, heads=heads, length=tokens), (padded, bias))
        yield Case("attention", "attended d_qkv d_bias", sides)
    else:
        print(f"Attention on {tokens} tokens in {dtype} has no kernel: it runs the twin.", file=sys.stderr)

    hidden = MLP_RATIO * width
    yield Case("bias_gelu", "y d_x d_bias", pair(bias_gelu, bias_gelu_twin, normal(rows, hidden), normal(hidden)))

    arrays = normal(rows, width), normal(rows, width), normal(width), normal(width), normal(width)
    gate = jnp.asarray((np.arange(rows)[:, None] // tokens % 10 > 0) / 0.9, jnp.float32)
    for name, options in {"add_norm": {}, "add_norm_gated": {"gate": gate}}.items():
        sides = pair(add_norm, add_norm_twin, *arrays, epsilon=NORM_EPSILON, **options)
        yield Case(name, "stream normed d_x d_branch d_bias d_scale d_offset", sides)


def upstream(side: Side) -> Any:
    """Random gradients for the outputs."""
    rng = np.random.default_rng(1)
    outputs = jax.eval_shape(side.function, *side.arrays)
    return jax.tree.map(lambda like: jnp.asarray(rng.standard_normal(like.shape, np.float32), like.dtype), outputs)


@cache
def both_passes(function: Callable[..., Any]) -> Callable[..., list[Array]]:
    def run(arrays: Sequence[Array], gradients: Any) -> list[Array]:
        is_exact = arrays[0].dtype == jnp.float32
        with jax.default_matmul_precision("highest" if is_exact else "default"):
            outputs, pull_back = jax.vjp(function, *arrays)
            # As in a step, the backward pass may use only what the forward pass left in memory.
            outputs, pull_back, gradients = jax.lax.optimization_barrier((outputs, pull_back, gradients))
            return jax.tree.leaves((outputs, pull_back(gradients)))

    return jax.jit(run)


def milliseconds(side: Side, calls: int) -> float:
    """The median round, after one that compiles."""
    run, gradients = both_passes(side.function), upstream(side)

    def timed() -> float:
        began = time.perf_counter()
        for _ in range(calls):
            results = run(side.arrays, gradients)
        jax.block_until_ready(results)
        return 1000 * (time.perf_counter() - began) / calls

    timed()
    return statistics.median(timed() for _ in range(ROUNDS))


def errors(case: Case) -> dict[str, float]:
    kernel = case.sides["kernel"]
    inputs = kernel.arrays, upstream(kernel)
    actual = both_passes(kernel.function)(*inputs)
    expected = both_passes(case.sides["twin"].function)(*jax.tree.map(lambda x: x.astype(jnp.float32), inputs))
    return {
        name: float(jnp.abs(ours - theirs).max() / jnp.abs(theirs).max())
        for name, ours, theirs in zip(case.tensors.split(), actual, expected, strict=True)
    }


def measure(case: Case, dtype: str, calls: int) -> Result:
    found = errors(case)
    times = {name: milliseconds(side, calls) for name, side in case.sides.items()}
    return {
        "kernel": case.name,
        "correct": all(error <= TOLERANCE[dtype] for error in found.values()),
        "errors": {name: error if np.isfinite(error) else None for name, error in found.items()},
        "milliseconds": times,
        "ratio": min(value for name, value in times.items() if name != "kernel") / times["kernel"],
    }


def describe(row: Result) -> str:
    times = ", ".join(f"{name} {value:.3f} ms" for name, value in row["milliseconds"].items())
    worst = max(np.inf if error is None else error for error in row["errors"].values())
    verdict = "right" if row["correct"] else "WRONG"
    return f"{row['shape']:8} {row['kernel']:15} {verdict} (error {worst:.1e}), ratio {row['ratio']:.2f}: {times}"


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=["vit_b16", "vit_l16"], help=", ".join(SHAPES))
    parser.add_argument("--dtype", choices=TOLERANCE, default="bfloat16")
    parser.add_argument("--calls", type=int, default=50, help=f"calls in each of {ROUNDS} timed rounds")
    parser.add_argument("--interpret", action="store_true", help="emulate the kernels")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_intermixed_args(words)
    device = jax.devices()[0]
    if unknown := [name for name in arguments.shapes if name not in SHAPES]:
        parser.error(f"there is no shape {unknown[0]}: choose from {', '.join(SHAPES)}")
    if arguments.calls < 1:
        parser.error("--calls must be at least 1")
    if not arguments.interpret and "cuda" not in device.client.platform_version.lower():
        parser.error("without an NVIDIA GPU each kernel is its twin, so nothing is checked: try `tiny --interpret`")

    rows = [
        {"shape": name} | measure(case, arguments.dtype, arguments.calls)
        for name in arguments.shapes
        for case in cases(SHAPES[name], arguments.dtype, arguments.interpret)
    ]
    correct = all(row["correct"] for row in rows)
    if arguments.json:
        run = {"device": device.device_kind, "jax": jax.__version__, "dtype": arguments.dtype}
        print(json.dumps(run | {"interpreted": arguments.interpret, "correct": correct, "kernels": rows}, indent=2))
    else:
        print(f"{arguments.dtype} on {device.device_kind}{', emulated' if arguments.interpret else ''}")
        print("\n".join(map(describe, rows)))
    return 0 if correct else 1


if __name__ == "__main__":
    sys.exit(main())
