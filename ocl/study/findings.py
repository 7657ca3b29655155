"""A study's results, analysed and put into plain sentences."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ocl.runs.console import counted
from ocl.study.design import LENGTHS
from ocl.study.effects import Effect, Strata, estimate_effects
from ocl.study.folder import Cell, Study
from ocl.study.linear_model import Model, Observation
from ocl.study.results import Result, metrics_of, summarise_cells

# What can move with a factor: its name, and how it is written.
QUANTITIES = {
    "updates": ("updates", "{:,}"),
    "epochs": ("epochs", "{:.4g}"),
    "learning_rate": ("peak learning rate", "{:.3g}"),
    "tokens_per_view": ("tokens per view", "{}"),
    "negatives": ("negatives", "{:,}"),
    "flops": ("nominal FLOPs", "{:.3g}"),
}
_RULES = {"linear": "proportional to the batch", "sqrt": "proportional to the batch's square root", "fixed": "fixed"}
_MOST_LISTED = 7  # all the effects of three factors
_MOST_SETS = 3
_MOVED = 1.02  # less than this is the rounding of epochs to whole batches


@dataclass(frozen=True)
class Analysis:
    study: Study
    results: Sequence[Result]
    cells: list[dict[str, Any]]
    effects: list[Effect]

    @classmethod
    def of(cls, study: Study, results: Sequence[Result]) -> "Analysis":
        scores = {metric: _observations(results, metric) for metric in metrics_of(study)}
        return cls(study, results, summarise_cells(study, results), estimate_effects(study.varied, scores))

    def anova(self, metric: str) -> list[dict[str, Any]]:
        return self._strata(metric).anova()

    def means(self, metric: str) -> dict[str, float]:
        """By the cell's name, and adjusted for the seeds that it lacks."""
        means = Model(self.study.factors, _observations(self.results, metric)).cell_means()
        return {cell.name: means[row] for cell in self.study.cells if (row := tuple(cell.levels.values())) in means}

    def front(self, metric: str) -> list[Cell]:
        """The cells that score better than every cheaper one, from the cheapest."""
        means, front = self.means(metric), []
        scored = [pair for pair in zip(self.study.cells, self.cells, strict=True) if pair[0].name in means]
        best = -1.0
        for cell, _ in sorted(scored, key=lambda pair: (pair[1]["step_device_hours"]["mean"], -means[pair[0].name])):
            if means[cell.name] > best:
                best = means[cell.name]
                front.append(cell)
        return front

    def findings(self, metric: str) -> list[str]:
        """Every main effect, the interactions that are clear, and the reason for whatever is not known."""
        effects = [effect for effect in self.effects if effect.metric == metric]
        interactions = [effect for effect in effects if len(effect.levels) > 1]
        known = [effect for effect in effects if effect.estimate is not None]
        sentences = [self._sentence(effect) for effect in known if len(effect.levels) == 1 or effect.is_clear]
        if interactions and all(effect.low is not None and not effect.is_clear for effect in interactions):
            widest = max(max(-(effect.low or 0), effect.high or 0) for effect in interactions)
            sentences.append(f"No interaction is clear, though one of up to {widest:.1f} points is not ruled out.")
        unknown = collections.defaultdict(list)
        for effect in effects:
            if effect.estimate is None:
                unknown[effect.obstacle].append(" x ".join(map(self.study.short, effect.levels)))
        if len(unknown) > _MOST_LISTED:
            which = "the other effects" if known else "any effect"
            sentences.append(f"Too few combinations of levels have a finished run to give {which}.")
            sentences += [] if known else self._against_first(metric)
        else:
            for why, names in unknown.items():
                some, names = "some effects" if known else "the effect", list(dict.fromkeys(names))
                more = f" or {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)
                sentences.append(f"No estimate for {some} of {' or '.join(names[:_MOST_LISTED])}{more}: {why}.")
        if any(effect.low is not None for effect in effects) and self._strata(metric).noise_is_unequal():
            spreads = [cell[metric]["std"] for cell in self.cells if cell[metric]["std"] is not None]
            sentences.append(
                f"These intervals are rough: they take all cells to be equally noisy, and their deviations run from "
                f"{min(spreads):.1f} to {max(spreads):.1f}."
            )
        return sentences or ["No factor has two levels yet, so there is nothing to compare."]

    def _against_first(self, metric: str) -> list[str]:
        """Each cell's mean against the first one's, named by the levels in which the two differ."""
        study, means = self.study, self.means(metric)
        scored, sentences = [cell for cell in study.cells if cell.name in means], []
        for cell in scored[1:]:
            first = scored[0]
            changes = [
                f"{study.short(key)} {level}" for key, level in cell.levels.items() if level != first.levels[key]
            ]
            gain = means[cell.name] - means[first.name]
            sentences.append(f"{', '.join(changes)}: {gain:+z.1f} points against the first cell, with no interval.")
        return sentences

    def cautions(self) -> list[str]:
        """What a reader must know before the findings."""
        runs, sentences = self.results, []
        for what, states in (
            ("run", [run.status for run in runs]),
            ("fine-tune", [run.finetune_status for run in runs]),
        ):
            if lacking := collections.Counter(state for state in states if state not in ("done", None)):
                counts = ", ".join(f"{count} {state}" for state, count in lacking.items())
                sentences.append(f"Of {counted(len(runs), what)}, these have no score and are left out: {counts}.")
        if (
            len(dtypes := sorted({run.dtype for run in runs if run.dtype})) > 1
            and "model.dtype" not in self.study.factors
        ):
            sentences.append(f"The runs are not alike: some computed in {' and some in '.join(dtypes)}.")
        return sentences

    def _strata(self, metric: str) -> Strata:
        return Strata(self.study.varied, _observations(self.results, metric))

    def _sentence(self, effect: Effect) -> str:
        (first, *others), short = effect.levels.items(), self.study.short
        subject = f"{short(first[0])} {first[1][0]} against {first[1][1]}"
        for key, (later, base) in others:
            subject += f", at {short(key)} {later} rather than {base}"
        size = f"{effect.estimate:+z.1f} points{' more' * bool(others)}"
        if effect.low is None:
            return f"{subject}: {size} ({effect.obstacle})."
        doubt = "" if effect.is_clear else ", not clear of zero"
        return f"{subject}: {size} ({effect.low:z.1f} to {effect.high:z.1f}){doubt}."


def _observations(results: Sequence[Result], metric: str) -> list[Observation]:
    return [Observation(each.cell.levels, each.seed, each.scores[metric]) for each in results if metric in each.scores]


def quantity(cell: Cell, name: str) -> str:
    return QUANTITIES[name][1].format(getattr(cell, name))


def controls(study: Study) -> str:
    budgets, (words, form) = [getattr(cell, study.hold) for cell in study.cells], QUANTITIES[study.hold]
    budget = " to ".join(dict.fromkeys(form.format(value) for value in (min(budgets), max(budgets))))
    apart = [study.short(key) for key in study.varied if key in LENGTHS]
    within = f" within each level of {apart[0]}" if apart else ""
    return f"Held equal{within}: {words} ({budget} a run). Learning rate: {_RULES[study.rate_rule]}."


def what_else_moved(study: Study) -> list[str]:
    """For each factor, the quantities that it drags along, at the first levels of the others where they do."""
    sentences = []
    for key, levels in study.varied.items():
        # Factors that only ever change together with this one cannot be held.
        pairs = {other: {(cell.levels[key], cell.levels[other]) for cell in study.cells} for other in study.varied}
        held = [other for other, its in study.varied.items() if not len(pairs[other]) == len(its) == len(levels)]
        groups = collections.defaultdict(list)
        for cell in study.cells:
            groups[", ".join(f"{study.short(other)} {cell.levels[other]}" for other in held)].append(cell)
        compared = {where: cells for where, cells in groups.items() if len(cells) == len(levels)} or {"": study.cells}
        moved = []
        for name, (words, _) in QUANTITIES.items():
            places = [where for where, cells in compared.items() if _moves([getattr(cell, name) for cell in cells])]
            for where in places[:1]:
                values = " / ".join(quantity(cell, name) for cell in compared[where])
                moved.append(f"{words} ({values}{f' at {where}' * (where != next(iter(compared)))})")
        subject = f"With {study.short(key)} {' / '.join(cell.levels[key] for cell in next(iter(compared.values())))}"
        sentences.append(
            f"{subject}, these moved too: {', '.join(moved)}." if moved else f"{subject}, nothing else moved."
        )
    return sentences


def _moves(values: Sequence[float]) -> bool:
    return max(values) > _MOVED * min(values)


def confounding(study: Study) -> list[str]:
    """What could not be estimated even if every run finished."""
    planned = {"": [Observation(cell.levels, 0, 0.0) for cell in study.cells]}
    obstacles = (effect.obstacle for effect in estimate_effects(study.varied, planned) if effect.estimate is None)
    return [f"In this design, {why}." for why in list(dict.fromkeys(obstacles))[:3]]


def protocol(study: Study) -> str:
    """What the scores are scores of."""
    many = len({cell.data.get("scored_on") for cell in study.cells}) > _MOST_SETS

    def named(data: dict[str, Any]) -> str:
        return "each cell's own set" if many else Path(data["scored_on"]).name

    places = dict.fromkeys(
        f"{data['scored_images']:,} images of the split {data['split']} of {named(data)}, "
        f"with {data['labelled_images']:,} labelled images to learn from"
        for cell in study.cells
        if (data := cell.data)
    )
    tuning = ""
    if study.finetune is not None:
        changes = f", and {', '.join(study.finetune)}" * bool(study.finetune)
        tuning = f" Fine-tuning trains the whole encoder, with the default recipe for its width{changes}."
    return (
        f"Top-1 accuracy in percent on {'; or '.join(places)}. kNN has 20 neighbours, and the linear probe is logistic "
        f"regression with a cross-validated penalty, both on frozen CLS features.{tuning}"
    )
