"""The objectives by name."""

from ocl.config.settings import FINETUNE, LINEAR, MAE, OCL, OCL_PLUS, Settings
from ocl.model.backbone import Backbone
from ocl.objectives.base import Objective
from ocl.objectives.classify import FineTuning, LinearProbe
from ocl.objectives.mae import MaskedAutoencoder
from ocl.objectives.ocl import OccludedContrast

OBJECTIVES: dict[str, type[Objective]] = {
    OCL: OccludedContrast,
    OCL_PLUS: OccludedContrast,  # with other defaults
    MAE: MaskedAutoencoder,
    FINETUNE: FineTuning,
    LINEAR: LinearProbe,
}


def objective_of(settings: Settings, classes: int = 0) -> Objective:
    return OBJECTIVES[settings.objective.name](settings, Backbone.of(settings), classes)
