"""The other ranks' side of an attempt. They read the run folder, and write nothing."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ocl.cluster import agreement
from ocl.cluster.team import Team
from ocl.config.settings import Settings
from ocl.errors import DivergedError, OclError
from ocl.preflight import Inputs
from ocl.runs.clock import Clock
from ocl.runs.folder import Record, RunFolder
from ocl.runs.stopping import StopRequest


@dataclass(frozen=True)
class Follower:
    settings: Settings
    run: RunFolder
    team: Team
    clock: Clock
    stop: StopRequest

    def train(self) -> OclError | None:
        """Returns nothing: rank 0 says how the run ended."""
        from ocl.session.trainer import Trainer, connect

        run, team, clock = self.run, self.team, self.clock
        agreement.check_shared_folder(run, team.share(None))
        team.gather(None)
        devices = connect(team.member, self.settings)
        with clock.waiting_for_peers():
            briefing = team.share(None)
        record, checkpoint = Record.from_json(briefing["record"]), briefing["checkpoint"]
        own = self.settings.flat()
        settings = record.settings.replace({key: own[key] for key in agreement.PER_HOST})
        inputs = Inputs.resume(settings, run, record, run.read_index("eval"))
        team.gather(None)
        clock.step = record.first_step if checkpoint is None else checkpoint
        # Rank 0 reads the same numbers, and reports a divergence once its last checkpoint is written.
        with contextlib.suppress(DivergedError):
            Trainer(inputs, devices, briefing["hosts"], clock, self.stop, self._note).run(
                run, record, checkpoint, saver=None, reporter=None
            )
        clock.on_peers = True
        return None

    def _note(self, use: str, damaged: Iterable[Sequence[str]]) -> None:
        if damaged:
            self.team.send(note=[use, damaged])
