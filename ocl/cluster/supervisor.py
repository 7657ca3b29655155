"""Runs `ocl.launch.supervisor` for a job that was queued with this module's name."""

import runpy

if __name__ == "__main__":
    runpy.run_module("ocl.launch.supervisor", run_name="__main__")
