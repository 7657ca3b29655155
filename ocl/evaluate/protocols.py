"""`ocl eval`: the protocols by name, and their results with the cost beside them."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any

from ocl.data.sources import locate
from ocl.encoders.load import Encoder
from ocl.evaluate.classes import learn_and_score, score_head
from ocl.evaluate.question import Question
from ocl.evaluate.segment import score_segments
from ocl.runs import scores
from ocl.runs.clock import Clock
from ocl.runs.console import log

_PROTOCOLS: dict[str, Callable[[Encoder, Question], list[dict[str, Any]]]] = {
    "knn": learn_and_score,
    "linear": learn_and_score,
    "segment": score_segments,
    "classifier": score_head,
}


def evaluate(encoder: Encoder, question: Question, clock: Clock) -> list[dict[str, Any]]:
    """A result for each protocol asked for. A run's folder keeps them."""
    model, results = encoder.model, _PROTOCOLS[question.protocols[0]](encoder, question)
    data = question.data if question.data.startswith("tfds:") else str(locate(question.data) or question.data)
    context: dict[str, Any] = {"encoder": model.name, "step": model.step, "data": data}
    context |= {"image_size": encoder.image_size, "soap": model.soap is not None}
    context |= {"dtype": encoder.dtype, "cost": cost_of(encoder, clock), "encoder_cost": model.cost}
    results = [result | context for result in results]
    for result in results if model.run else ():
        asked = dataclasses.asdict(question) | {"protocols": None, "data": data}
        asked |= {} if model.soap is None else {"soap": zlib.crc32(model.soap.tobytes())}
        try:
            scores.keep(model.run, result, [asked, encoder.image_size, encoder.dtype, model.pixels.white])  # type: ignore[arg-type]
        except OSError as error:
            log.warning("The result is not kept in %s: %s.", model.run, error.strerror)
    return results


def cost_of(encoder: Encoder, clock: Clock) -> dict[str, Any]:
    """Of this command so far."""
    hours, devices = sum(clock.seconds().values()) / 3600, encoder.devices
    return {
        "wall_hours": hours,
        "device_hours": hours * devices.count,
        "gpu_hours": hours * devices.count * (devices.platform == "gpu"),
        "device_kinds": [devices.kind],
    }
