"""The versions of the code and of the libraries that a run's numbers depend on."""

import hashlib
import platform
from importlib import metadata
from pathlib import Path

import ocl

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy", "pillow")


def versions() -> dict[str, str]:
    """`code` is a digest of ocl's source, which tells two checkouts of one version apart."""
    sources = sorted(Path(ocl.__file__).parent.rglob("*.py"))
    recipes = Path(ocl.__file__).parent / "configs"  # inside the package only when installed from a wheel
    code = b"".join(path.read_bytes() for path in sources if path.parent != recipes and path.stem != "__init__")
    return {
        "ocl": ocl.__version__,
        "code": hashlib.sha256(code).hexdigest()[:12],
        "python": ".".join(platform.python_version_tuple()[:2]),
        **{name: metadata.version(name) for name in _LIBRARIES},
    }
