import logging
from unittest import mock

import pytest

from ocl.runs.clock import PHASES
from ocl.runs.console import log
from ocl.train.reporter import Reporter
from tests.support.models import small_settings


@pytest.mark.parametrize(("first_wait", "wait", "warnings"), [(0, 1, 1), (0, 0.1, 0), (60, 0, 0)])
def test_devices_that_keep_waiting_for_input_bring_one_warning(caplog, first_wait, wait, warnings):
    clock = mock.Mock(step=0)
    reporter = Reporter(small_settings(), 100, clock, [], mock.Mock())
    with mock.patch.object(log, "handlers", [caplog.handler]), mock.patch.object(log, "propagate", False):
        for step in range(1, 40):
            clock.seconds.return_value = dict.fromkeys(PHASES, 0) | {
                "steps": 3 * step,
                "input": first_wait + wait * step,
            }
            reporter.report(step, {}, {})
    said = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert ["wait for input 25% of the time" in message for message in said] == [True] * warnings
