"""The versions of the code and of the libraries that a run's numbers depend on."""

import hashlib
import platform
from importlib import metadata
from pathlib import Path

import ocl

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy", "pillow")


def versions() -> dict[str, str]:
    """Returns the versions of ocl, Python and the main libraries.

    The entry `code` is a hash of ocl's source, which tells two checkouts of one version apart.
    """
    return {
        "ocl": ocl.__version__,
        "code": source_digest(Path(ocl.__file__).parent),
        "python": ".".join(platform.python_version_tuple()[:2]),
        **{name: metadata.version(name) for name in _LIBRARIES},
    }


def source_digest(package: Path) -> str:
    """Returns a hash of the Python files in a package, other than its recipes."""
    recipes = package / "configs"  # inside the package only when installed from a wheel
    sources = [path for path in sorted(package.rglob("*.py")) if not path.is_relative_to(recipes)]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]
