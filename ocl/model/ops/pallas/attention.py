"""Attention for short sequences, straight from the packed output of the qkv product.

One program holds all the keys and values of one head of one view, so the softmax is the plain one, and the backward
pass needs only the inputs. The qkv bias is added here, so that its gradient costs no pass over memory.
"""

import math
import operator
from collections.abc import Iterable
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from ocl.model.ops.pallas.launch import launch
from ocl.model.ops.pallas.tiles import Reference, Span, load, product, store

Packed = Float[Array, "batch tokens 3*width"]  # columns ordered q/k/v, head, feature
Bias = Float[Array, " 3*width"]
Attended = Float[Array, "batch tokens width"]
Tile = Float[Array, "rows columns"]

QUERY, KEY, VALUE = range(3)
SMALLEST_SIDE = 16  # of a product on the tensor cores
LARGEST_PIECE = 64


def packed_attention(qkv: Packed, bias: Bias, *, heads: int, length: int, interpret: bool = False) -> Attended:
    """Attention to the first `length` tokens; the rest are padding. `qkv` does not include `bias` yet."""
    return _packed_attention(heads, length, interpret, qkv, bias)


def _side(size: int) -> int:
    return max(pl.next_power_of_2(size), SMALLEST_SIDE)


def _pieces(tokens: int) -> list[tuple[int, int]]:
    """Starts and sizes. 69 tokens are 64 + 16: a single tile of 128 would compute 2.6 times as many scores."""
    # The short piece comes first, so that only its few results wait in registers while the long one is computed.
    starts = reversed(range(0, tokens, LARGEST_PIECE))
    return [(start, min(_side(tokens - start), LARGEST_PIECE)) for start in starts]


def _total(terms: Iterable[Tile]) -> Tile:
    return reduce(operator.add, terms)


class _Head:
    """A program's head of its view. Tiles come as lists, with one for each piece of the sequence."""

    def __init__(self, qkv: Reference, bias: Reference, heads: int, tokens: int, length: int) -> None:
        self.qkv, self.bias, self.width = qkv, bias, qkv.shape[1] // 3
        features = self.width // heads
        self.scale = features**-0.5
        self.view = pl.program_id(1)
        self.features = Span.of(0, _side(features), features).moved(pl.program_id(0) * features)
        self.pieces = [Span.of(start, size, tokens).moved(self.view * tokens) for start, size in _pieces(tokens)]
        self.attendable = [
            None if start + size <= length else Span.of(start, size, length).inside for start, size in _pieces(tokens)
        ]
        self.keys = [self.read(KEY, piece) for piece in self.pieces]
        self.values = [self.read(VALUE, piece) for piece in self.pieces]

    def columns(self, part: int) -> Span:
        return self.features.moved(part * self.width)

    def read(self, part: int, piece: Span) -> Tile:
        columns = self.columns(part)
        return (load(self.qkv, piece, columns) + load(self.bias, Span.single(0), columns)).astype(self.qkv.dtype)

    def product(self, left: Tile, right: Tile, over: tuple[int, int] = (1, 0)) -> Tile:
        return product(left.astype(self.qkv.dtype), right.astype(self.qkv.dtype), over)

    def weights(self, query: Tile) -> list[Tile]:
        """The softmax over every piece of the keys. Powers of two take one instruction."""
        scores = [self.product(query, key, (1, 1)) * (self.scale / math.log(2)) for key in self.keys]
        scores = [
            tile if attendable is None else jnp.where(attendable[None, :], tile, -jnp.inf)
            for tile, attendable in zip(scores, self.attendable, strict=True)
        ]
        largest = reduce(jnp.maximum, (tile.max(1, keepdims=True) for tile in scores))
        powers = [jnp.exp2(tile - largest) for tile in scores]
        share = 1 / _total(tile.sum(1, keepdims=True) for tile in powers)
        return [tile * share for tile in powers]


def _attention_forward(sizes: tuple[int, int, int], qkv: Reference, bias: Reference, attended: Reference) -> None:
    head = _Head(qkv, bias, *sizes)
    for piece in head.pieces:
        weights = head.weights(head.read(QUERY, piece))
        store(attended, piece, head.features, _total(map(head.product, weights, head.values)))


def _attention_backward(
    sizes: tuple[int, int, int], qkv: Reference, bias: Reference, d_attended: Reference, d_qkv: Reference,
    d_bias: Reference,
) -> None:  # fmt: skip
    head = _Head(qkv, bias, *sizes)
    queries, d_outs, all_weights, all_d_scores = [], [], [], []  # for each piece of the queries
    d_query_bias = d_value_bias = jnp.zeros((1, len(head.features.indices)), jnp.float32)
    for piece in head.pieces:
        # Rows past the last token read a gradient of zero, and so add nothing to any sum.
        query, d_out = head.read(QUERY, piece), load(d_attended, piece, head.features).astype(qkv.dtype)
        weights = head.weights(query)
        pairs = [(tile, head.product(d_out, value, (1, 1))) for tile, value in zip(weights, head.values, strict=True)]
        mean = _total((tile * d_tile).sum(1, keepdims=True) for tile, d_tile in pairs)
        d_scores = [(tile * (d_tile - mean) * head.scale).astype(qkv.dtype) for tile, d_tile in pairs]
        # Kept in the narrow dtype, these take fewer registers than running sums for the keys and values would.
        queries.append(query)
        d_outs.append(d_out)
        all_weights.append([tile.astype(qkv.dtype) for tile in weights])
        all_d_scores.append(d_scores)
        d_query = _total(map(head.product, d_scores, head.keys))
        store(d_qkv, piece, head.columns(QUERY), d_query)
        d_query_bias += d_query.sum(0, keepdims=True)
    over_queries = partial(head.product, over=(0, 0))
    for number, piece in enumerate(head.pieces):
        d_key = _total(map(over_queries, (row[number] for row in all_d_scores), queries))
        store(d_qkv, piece, head.columns(KEY), d_key)
        d_value = _total(map(over_queries, (row[number] for row in all_weights), d_outs))
        store(d_qkv, piece, head.columns(VALUE), d_value)
        d_value_bias += d_value.sum(0, keepdims=True)
    # The keys' bias moves all of a query's scores alike, which the softmax ignores.
    for part, total in enumerate((d_query_bias, jnp.zeros_like(d_query_bias), d_value_bias)):
        store(d_bias, Span.single(head.view), head.columns(part), total)


def _warps(qkv: Packed) -> int:
    """Four warps make one of Hopper's 64-row products. Exact float32 products cannot use those, and need registers."""
    return 8 if qkv.dtype == jnp.float32 else 4


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _packed_attention(heads: int, length: int, interpret: bool, qkv: Packed, bias: Bias) -> Attended:
    batch, tokens, columns = qkv.shape
    body = partial(_attention_forward, (heads, tokens, length))
    output = jax.ShapeDtypeStruct((batch * tokens, columns // 3), qkv.dtype)
    inputs = qkv.reshape(-1, columns), bias[None]
    (attended,) = launch(body, inputs, [output], (heads, batch), _warps(qkv), interpret)
    return attended.reshape(batch, tokens, -1)


def _forward(heads: int, length: int, interpret: bool, qkv: Packed, bias: Bias) -> tuple[Attended, tuple[Packed, Bias]]:
    return _packed_attention(heads, length, interpret, qkv, bias), (qkv, bias)


def _backward(
    heads: int, length: int, interpret: bool, saved: tuple[Packed, Bias], d_attended: Attended
) -> tuple[Packed, Bias]:
    qkv, bias = saved
    batch, tokens, columns = qkv.shape
    body = partial(_attention_backward, (heads, tokens, length))
    inputs = qkv.reshape(-1, columns), bias[None], d_attended.reshape(batch * tokens, -1)
    outputs = inputs[0], jax.ShapeDtypeStruct((batch, columns), jnp.float32)
    d_qkv, d_bias = launch(body, inputs, outputs, (heads, batch), _warps(qkv), interpret)
    return d_qkv.reshape(qkv.shape), d_bias.sum(0)


_packed_attention.defvjp(_forward, _backward)
