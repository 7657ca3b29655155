"""Running Python as a colleague would, who has PyTorch but neither JAX nor ocl."""

import json
import re
import subprocess
import sys

_RUNNER = """
import json, sys
sys.modules.update(jax=None, flax=None, ocl=None)
results = {}
for name, program in json.load(sys.stdin).items():
    scope = {}
    exec(program, scope)
    results[name] = scope["result"]
print()
print(json.dumps(results, default=lambda value: value.tolist() if hasattr(value, "tolist") else list(value)))
"""


def run_without_ocl(programs, cwd):
    """The `result` that each of the named programs assigns. They share a process, since imports take seconds."""
    command = [sys.executable, "-P", "-c", _RUNNER]
    done = subprocess.run(command, input=json.dumps(programs), capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
