"""The digits recipe, which first plants $FAULTS in its own process and in the processes that try the kernels."""

import os
import runpy
import sys
from pathlib import Path

import ocl


def get_config():
    if "FAULTS" in os.environ:
        sys.path.insert(0, str(Path(__file__).parent))  # A process that tries kernels inherits this path.
        runpy.run_path(Path(__file__).with_name("sitecustomize.py"))
    return ocl.load_recipe("digits")
