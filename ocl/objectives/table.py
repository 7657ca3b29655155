"""The objectives by name."""

from ocl.config.settings import FINETUNE, LINEAR
from ocl.objectives.base import Objective
from ocl.objectives.classify import FineTuning, LinearProbe
from ocl.objectives.ocl import OccludedContrast

OBJECTIVES: dict[str, type[Objective]] = {"ocl": OccludedContrast, FINETUNE: FineTuning, LINEAR: LinearProbe}
