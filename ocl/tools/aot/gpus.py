"""The GPUs that a step can be compiled for."""

import math
import re
from dataclasses import dataclass, replace

from ocl.errors import InputError

MOST_GPUS = 4096
_GPUS_PER_HOST = 8


@dataclass(frozen=True)
class Gpu:
    """A kind of GPU. The figures are those of XLA's own descriptions and of NVIDIA's data sheets.

    Attributes:
        name: The name that the driver reports.
        generation: The major compute capability.
        cores: Its streaming multiprocessors.
        memory_bytes: Its memory.
        memory_bandwidth: In bytes a second, as are the next two.
        nvlink_bandwidth: What it can send within its host.
        network_bandwidth: What it can send to other hosts, in NVIDIA's own servers.
    """

    name: str
    generation: int
    cores: int
    memory_bytes: int
    memory_bandwidth: float
    nvlink_bandwidth: float
    network_bandwidth: float = 50e9
    clock_ghz: float = 1.98
    l2_bytes: int = 50 * 2**20
    shared_bytes: int = 228 * 2**10  # for each core
    fpus: int = 128  # for each core

    @property
    def float32_flops(self) -> float:
        """The peak for exact float32 products, which cannot use the tensor cores."""
        return 2 * self.cores * self.fpus * self.clock_ghz * 1e9

    def target_config(self) -> str:
        """This GPU as XLA's `GpuTargetConfigProto`, in text."""
        features = "ACCELERATED_FEATURES" if self.generation >= 9 else "NONE"
        return f"""
            platform_name: "CUDA"
            device_description_str: "{self.name}"
            dnn_version_info {{ major: 9 minor: 10 }}
            gpu_device_info {{
              name: "{self.name}" driver_version: "13.0.0" runtime_version: "13.0.0" dnn_version: "9.10.0"
              cuda_compute_capability {{ major: {self.generation} feature_extension: {features} }}
              core_count: {self.cores} fpus_per_core: {self.fpus} clock_rate_ghz: {self.clock_ghz}
              device_memory_size: {self.memory_bytes} memory_bandwidth: {self.memory_bandwidth:.0f}
              l2_cache_size: {self.l2_bytes} shared_memory_per_core: {self.shared_bytes}
              shared_memory_per_block: 49152 shared_memory_per_block_optin: {self.shared_bytes - 1024}
              registers_per_core_limit: 65536 registers_per_block_limit: 65536
              threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
              thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
              block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            }}
        """


_A100 = Gpu("NVIDIA A100-SXM4-80GB", 8, 108, 85_100_068_864, 2.039e12, 300e9, 25e9, 1.41, 40 * 2**20, 164 * 2**10, 64)
_H100 = Gpu("NVIDIA H100 80GB HBM3", 9, 132, 84_942_979_072, 3.352e12, 450e9)
GPUS = {
    "a100": _A100,
    "h100": _H100,
    "h200": replace(_H100, name="NVIDIA H200", memory_bytes=151_397_597_184, memory_bandwidth=4.8e12),
    "b200": Gpu("NVIDIA B200", 10, 148, 191_514_411_008, 7.672e12, 900e9, clock_ghz=1.965, l2_bytes=132_644_864),
}


@dataclass(frozen=True)
class Target:
    """A number of GPUs of one kind, on hosts of up to eight."""

    gpu: Gpu
    count: int

    @classmethod
    def parse(cls, text: str) -> "Target":
        """From a name and a number, such as `h100:8`. A name alone means one GPU."""
        match = re.fullmatch(r"\s*(\w+)\s*(?::\s*(\d{1,9})\s*)?", text.lower())
        if not match or match[1] not in GPUS:
            raise InputError(
                f"--compile-for is {text!r}. It takes a GPU ({', '.join(GPUS)}) and their number, as in h100:8."
            )
        if not 1 <= (count := int(match[2] or 1)) <= MOST_GPUS:
            raise InputError(f"--compile-for takes from 1 to {MOST_GPUS:,} GPUs, but has {count:,}.")
        return cls(GPUS[match[1]], count)

    @property
    def per_host(self) -> int:
        """The number of GPUs in each host."""
        return self.count if self.count <= _GPUS_PER_HOST else math.gcd(self.count, _GPUS_PER_HOST)

    @property
    def hosts(self) -> int:
        """The number of hosts."""
        return self.count // self.per_host
