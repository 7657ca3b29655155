"""Which weights are cut among the devices, and which of them travel together."""

import collections
import re
from typing import Any

import jax

from ocl.config.settings import Settings
from ocl.distributed.mesh import AXIS, Devices
from ocl.model.shards import Shard, Transfer, gather


class WeightLayout:
    """How a run's weights, or any other pytree of arrays, lie on its devices.

    Attributes:
        shardings: Each weight's sharding.
        specs: The same as partition specs, for `shard_map`.
    """

    def __init__(self, params: Any, settings: Settings, devices: Devices) -> None:
        self.shardings = devices.layout(params, settings.train.shard_weights)
        self.specs = jax.tree.map(lambda sharding: sharding.spec, self.shardings)
        self._settings, self._devices = settings, devices.count

    def for_model(self, shards: Any) -> Any:
        """Turns one device's shards into weights that a model can take. Their gradients are summed over the devices.

        Each block is a bucket, which `run_blocks` gathers when it gets there. The rest of a part is gathered here.
        """
        if self._devices == 1:
            return shards
        # Whole weights have room for whole gradients, which microbatches add up and then send only once.
        gather_blocks_now = not self._settings.train.shard_weights and self._settings.microbatches(self._devices)[0] > 1
        leaves, structure = jax.tree.flatten_with_path(shards)
        buckets: dict[Any, dict[int, Shard]] = collections.defaultdict(dict)
        for index, ((path, value), spec) in enumerate(zip(leaves, jax.tree.leaves(self.specs), strict=True)):
            block = re.match(r"blocks\.\d+\.", jax.tree_util.keystr(path[-1:], simple=True))
            transfer = Transfer(AXIS, len(spec) - 1 if spec else None, self._settings.train.gradient_dtype)
            buckets[path[:-1], block and block[0]][index] = Shard(value, transfer)
        weights: dict[int, Any] = {}
        for (_, block), bucket in buckets.items():
            weights |= bucket if block and not gather_blocks_now else gather(bucket)
        return jax.tree.unflatten(structure, [weights[index] for index in range(len(leaves))])
