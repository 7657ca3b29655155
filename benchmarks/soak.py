"""Kills a two-process run again and again, and compares it with one that was left alone.

    python benchmarks/soak.py [--kills 20] [--seed 0] [--json]

It fails unless both end with the same bits and metrics, and the ledger's wall-clock time is within 5%, plus 2 s
for each kill, of the attempts' lifetimes as timed from outside. It runs on the CPU.
"""

import argparse
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from ocl.runs import cost, ledger
from ocl.runs.files import read_rows
from ocl.runs.folder import RunFolder

SETTINGS = ["model.width=16", "model.heads=2", "train.batch_size=32", "data.crop=true", "log.every_steps=1"]
SETTINGS += ["checkpoint.every_steps=25", "monitor.every_steps=100", "monitor.bank_size=200"]
STEPS_PER_KILL = 100
EARLY_SHARE = 0.3  # of kills, which come while starting or compiling


class Attempt:
    def __init__(self, run: RunFolder, steps: int) -> None:
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
        job = os.environ | {"OCL_COORDINATOR": address, "OCL_NUM_PROCESSES": "2", "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, "-P", "-m", "ocl", "pretrain", "digits", "--workdir", str(run), *SETTINGS]
        # A rank that is killed before it joins is only missed after this long.
        command += [f"train.steps={steps}", "watchdog.join_seconds=15"]
        self.began = time.monotonic()
        with run.path.with_suffix(".log").open("a") as log:
            self.ranks = [
                subprocess.Popen(command, env=job | {"OCL_PROCESS_ID": rank}, stdout=log, stderr=log) for rank in "01"
            ]

    def lifetime(self, limit: float) -> float:
        """From the start until the last rank has left."""
        try:
            for rank in self.ranks:
                rank.wait(limit)
        finally:
            for rank in self.ranks:
                rank.kill()
        return time.monotonic() - self.began


def finish(run: RunFolder, steps: int) -> float:
    attempt = Attempt(run, steps)
    seconds = attempt.lifetime(limit=1800)
    if any(rank.returncode for rank in attempt.ranks):
        sys.exit(run.path.with_suffix(".log").read_text())
    return seconds


def outcome(run: RunFolder, steps: int) -> tuple[list[bytes], list[Any]]:
    state = [
        array.tobytes() for array in jax.tree.leaves(ocp.PyTreeCheckpointer().restore(run.checkpoints.state(steps)))
    ]
    return state, [row | {"images_per_second": None} for row in read_rows(run.metrics)]


def soak(folder: Path, kills: int, seed: int) -> dict[str, Any]:
    rng, steps = random.Random(seed), STEPS_PER_KILL * (kills + 2)
    calm, rough = RunFolder(folder / "calm"), RunFolder(folder / "rough")
    finish(calm, steps)
    seconds = ledger.read(calm)[0].seconds
    to_first_step = seconds["startup"] + seconds["compiling"]

    lived, slowest_exit = 0.0, 0.0
    for number in range(1, kills + 1):
        attempt, victims = Attempt(rough, steps), rng.choice([[0], [1], [0, 1]])
        if rng.random() < EARLY_SHARE:
            time.sleep(rng.uniform(0, 0.8 * to_first_step))
        else:
            target = STEPS_PER_KILL * number + rng.randrange(STEPS_PER_KILL)
            while len(read_rows(rough.metrics)) <= target and attempt.ranks[0].poll() is None:
                time.sleep(0.05)
        if any(rank.poll() is not None for rank in attempt.ranks):
            sys.exit(f"An attempt ended before it was killed:\n{rough.path.with_suffix('.log').read_text()}")
        killed_at = time.monotonic() - attempt.began
        for victim in victims:
            attempt.ranks[victim].kill()
        lifetime = attempt.lifetime(limit=60)
        lived, slowest_exit = lived + lifetime, max(slowest_exit, lifetime - killed_at)
        print(
            f"kill {number}: ranks {victims} after {killed_at:.1f} s, checkpoint {rough.checkpoints.latest()}",
            file=sys.stderr,
        )
    lived += finish(rough, steps)

    totals = cost.own_cost(ledger.read(rough))
    return {
        "kills": kills,
        "same_bits": outcome(rough, steps) == outcome(calm, steps),
        "ledger_seconds": 3600 * totals["wall_hours"],
        "outside_seconds": lived,
        "allowed_difference": 0.05 * lived + 2 * kills,
        "slowest_exit_seconds": slowest_exit,
        "steps_lost": totals["steps_lost"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        result = soak(Path(folder), arguments.kills, arguments.seed)
    print(
        json.dumps(result, indent=2)
        if arguments.json
        else "\n".join(f"{key}: {value}" for key, value in result.items())
    )
    ledger_holds = abs(result["ledger_seconds"] - result["outside_seconds"]) <= result["allowed_difference"]
    sys.exit(0 if result["same_bits"] and ledger_holds else 1)


if __name__ == "__main__":
    main()
