"""The protocols that name an image's class: kNN, the quick linear probe, and a model's own head."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from ocl.data import sources
from ocl.data.dataset import UNREADABLE, digests
from ocl.data.examples import Source
from ocl.data.reading import Damage
from ocl.encoders.load import Encoder
from ocl.errors import InputError
from ocl.evaluate.features import extract
from ocl.evaluate.knn import TEMPERATURE, knn_predict
from ocl.evaluate.linear import fit_probe
from ocl.evaluate.question import Question, TestSet, check_labelled, choose_splits, classifier_split, extra_tests
from ocl.runs.console import log
from ocl.runs.scores import accuracy

_STRAY_DUPLICATES = 0.05  # real sets have a few images in both of their splits

Result = dict[str, Any]
# From features, and the classes that may be named, to predictions.
Predictor = Callable[[Float[np.ndarray, "images width"], Bool[np.ndarray, " classes"]], Int[np.ndarray, " images"]]


def learn_and_score(encoder: Encoder, question: Question) -> list[Result]:
    """kNN and the quick probe, which learn from the features of the training split."""
    source = sources.open_source(question.data)
    check_labelled(source, sources.training_split(source, question.train_split, "--train-split"), question.data)
    source, train, split = choose_splits(source, question, encoder.model)
    if question.labels_per_class:
        source = sources.with_few_labels(source, train, question.labels_per_class, question.seed)
    tests, teacher = _tests(source, split, question), f"the split {train} of {question.data}"
    if source.labels_are_listed:  # before the features, which can take hours
        _check_classes(
            tests, [source.classes[label] for label in np.unique(source.splits[train].labels()) if label >= 0], teacher
        )
    bank = extract(encoder, source.splits[train], question.pool, f"Embedding {train}").labelled()
    present, labels = np.unique(bank.labels, return_inverse=True)
    classes = [source.classes[label] for label in present]
    if len(classes) < 2:
        raise InputError(f"There is nothing to tell apart: {teacher} has fewer than two classes.")
    learners = {"knn": _knn, "linear": _linear}
    learnt = {name: learners[name](bank.values, labels, question) for name in question.protocols}
    scored = _score(encoder, tests, question.pool, classes, teacher, {name: pair[0] for name, pair in learnt.items()})
    taught = {"train_split": train, "train_examples": len(labels), "labels_per_class": question.labels_per_class}
    taught |= {"seed": question.seed} if question.labels_per_class else {}
    for name, (_, capacity) in learnt.items():
        scored[name] |= taught | {"capacity": {"features": question.pool, "width": encoder.width, **capacity}}
        scored[name]["skipped"] = [damage._asdict() for damage in bank.skipped] + scored[name]["skipped"]
    return list(scored.values())


def score_head(encoder: Encoder, question: Question) -> list[Result]:
    model = encoder.model
    if not model.classes:
        raise InputError(f"{model.name} has no classifier. Train one with `ocl finetune`, or use knn or linear.")
    source, split = classifier_split(sources.open_source(question.data), question, model)
    tests, teacher = _tests(source, split, question), "the classifier"
    if source.labels_are_listed:
        _check_classes(tests, model.classes, teacher)
    predictors = {"classifier": _by_logits(model.head["kernel"], model.head["bias"])}
    (result,) = _score(encoder, tests, model.pool, model.classes, teacher, predictors).values()
    capacity = {"features": model.pool, "width": encoder.width, "parameters": (encoder.width + 1) * len(model.classes)}
    return [result | {"capacity": capacity, "includes_training_images": _has_seen(model.trained_on.split(), tests[0])}]


def _has_seen(trained_on: Sequence[str], test: TestSet) -> bool:
    """Finds a sample of the training images by their contents, wherever they have been moved or packed."""
    found = len(set(trained_on) & set(digests(test.examples)) - {UNREADABLE}) if trained_on else 0
    if seen := found > _STRAY_DUPLICATES * len(trained_on):
        message = "About %.0f%% of the classifier's training images are among those of %s, so this is no test score."
        log.warning(message, 100 * found / len(trained_on), test.name)
    return seen


def _knn(bank: np.ndarray, labels: np.ndarray, question: Question) -> tuple[Predictor, Result]:
    def predict(features: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        voters = slice(None) if allowed.all() else allowed[labels]
        return knn_predict(bank[voters], labels[voters], features, question.neighbours)

    return predict, {"neighbours": min(question.neighbours, len(bank)), "temperature": TEMPERATURE, "parameters": 0}


def _linear(bank: np.ndarray, labels: np.ndarray, question: Question) -> tuple[Predictor, Result]:
    probe = fit_probe(bank, labels, int(labels.max()) + 1)
    capacity = {"parameters": probe.kernel.size + probe.bias.size, "c": probe.c, "validated_on": probe.validated_on}
    return _by_logits(probe.kernel, probe.bias), capacity


def _by_logits(kernel: np.ndarray, bias: np.ndarray) -> Predictor:
    return lambda features, allowed: np.where(allowed, features @ kernel + bias, -np.inf).argmax(axis=1)


def _tests(source: Source, split: str | None, question: Question) -> list[TestSet]:
    if split is None:
        return extra_tests(question)
    check_labelled(source, split, question.data)
    return [TestSet(split, source.splits[split], list(source.classes)), *extra_tests(question)]


def _check_classes(tests: Sequence[TestSet], known: Sequence[str], teacher: str) -> None:
    for test in tests:
        _numbers(test, test.examples.labels(), known, teacher)


def _numbers(test: TestSet, labels: np.ndarray, known: Sequence[str], teacher: str) -> Int[np.ndarray, " images"]:
    """A test set's labels, as numbers of the `known` classes with the same names."""
    numbers = {name: number for number, name in enumerate(known)}
    used = [test.classes[label] for label in np.unique(labels) if label >= 0]
    sources.check_known([name for name in used if name not in numbers], f"The test set {test.name}", teacher, known)
    return np.array([numbers.get(name, -1) for name in test.classes])[labels]


def _score(
    encoder: Encoder,
    tests: Sequence[TestSet],
    pool: str,
    classes: Sequence[str],
    teacher: str,
    predictors: dict[str, Predictor],
) -> dict[str, Result]:
    rows: dict[str, list[Result]] = {name: [] for name in predictors}
    skipped = []
    for test in tests:
        whole = extract(encoder, test.examples, pool, f"Embedding {test.name}")
        found, loose = whole.labelled(), whole.positions[whole.labels < 0].tolist()
        left_out = [*found.skipped, *(Damage(test.examples.path(position), "it has no class") for position in loose)]
        if not len(found.labels):
            raise InputError(f"The test set {test.name} has no labelled image that can be read.")
        truth = _numbers(test, found.labels, classes, teacher)
        allowed = np.isin(classes, test.classes) if test.is_extra else np.ones(len(classes), bool)
        prefix = f"{test.name}/" * test.is_extra
        skipped += [{"path": prefix + damage.path, "reason": damage.reason} for damage in left_out]
        for name, predict in predictors.items():
            right = int((predict(found.values, allowed) == truth).sum())
            rows[name].append({"split": test.name, **accuracy(right, len(truth)), "classes": int(allowed.sum())})
    return {
        name: {"protocol": name, **scores[0], **_extras(tests, scores), "skipped": skipped}
        for name, scores in rows.items()
    }


def _extras(tests: Sequence[TestSet], scores: list[Result]) -> Result:
    extras: Result = {"tests": [score for test, score in zip(tests, scores, strict=True) if test.is_extra]}
    levels: dict[str, list[float]] = {}
    for test, score in zip(tests, scores, strict=True):
        if test.corruption:
            levels.setdefault(test.corruption, []).append(score["top1"])
    if levels:
        means = {corruption: float(np.mean(values)) for corruption, values in levels.items()}
        extras |= {"corruptions": means, "mean_corruption_top1": float(np.mean(list(means.values())))}
    return extras
