"""Every setting, with its default, its range, and whether a resume may change it."""

import dataclasses
import math
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Range(NamedTuple):
    holds: Callable[[Any], bool]
    words: str


def between(low: int, high: int) -> Range:
    return Range(lambda value: low <= value <= high, f"from {low:,} to {high:,}")


def one_of(*names: str) -> Range:
    return Range(lambda value: value in names, "one of " + ", ".join(names))


ANY = Range(lambda value: True, "")
POSITIVE = Range(lambda value: value > 0, "above 0")
NOT_NEGATIVE = Range(lambda value: value >= 0, "0 or more")
SHARE = Range(lambda value: 0 <= value < 1, "a share: at least 0 and below 1")
NONZERO_SHARE = Range(lambda value: 0 < value <= 1, "a share: above 0 and at most 1")
CHANCE = Range(lambda value: 0 <= value <= 1, "from 0 to 1")
MAX_STEPS = 2**31 - 1  # the step counter is an int32
MAX_BANDS = 1024
NORM_EPSILON = 1e-6
RETRY_SECONDS = 30.0
_LOSS_ROWS = 1024
OCL, OCL_PLUS, MAE = "ocl", "ocl_plus", "mae"
FINETUNE, LINEAR = SUPERVISED = ("finetune", "linear")  # the objectives that learn from labels


def fixed(default: Any, allowed: Range = ANY) -> Any:
    """A setting that affects the result, and so keeps the value that the run started with."""
    return field(default=default, metadata={"allowed": allowed, "kind": "fixed"})


def automatic(allowed: Range = ANY) -> Any:
    """A fixed setting that, left unset, is chosen at the first start and kept from then on."""
    return field(default=None, metadata={"allowed": allowed, "kind": "automatic"})


def free(default: Any, allowed: Range = ANY) -> Any:
    """A setting that affects only speed or logging, and may differ at each start."""
    return field(default=default, metadata={"allowed": allowed, "kind": "free"})


@dataclass(frozen=True)
class DataSettings:
    # Data may move, so a resume compares the source's contents and not its path.
    source: str = free("", Range(bool, "`digits`, an image folder, a TFDS folder or tfds:NAME"))
    split: str | None = automatic()
    holdout: float = fixed(0.0, SHARE)
    labels_per_class: int | None = fixed(None, POSITIVE)
    image_size: int = fixed(224, between(2, 4096))
    pixels: str | None = automatic(one_of("picture", "bands"))
    channels: int | None = automatic(between(1, MAX_BANDS))
    mean: tuple[float, ...] | None = automatic()
    std: tuple[float, ...] | None = automatic(Range(lambda values: min(values) > 0, "above 0 for each channel"))
    nodata: float | None = automatic()
    white_level: float | None = automatic(POSITIVE)
    crop: bool = fixed(True)
    crop_min_area: float = fixed(0.2, NONZERO_SHARE)
    flip: bool = fixed(True)
    eval_crop_fraction: float = fixed(0.875, Range(lambda value: 0.1 <= value <= 1, "from 0.1 to 1"))
    decode: str | None = automatic(one_of("full", "reduced"))
    on_device: bool | None = automatic()
    workers: int | None = free(None, between(0, 1024))
    max_damaged: float = free(0.05, CHANCE)
    retry_seconds: float = free(RETRY_SECONDS, NOT_NEGATIVE)


@dataclass(frozen=True)
class ModelSettings:
    width: int = fixed(768, between(4, 32_768))
    depth: int = fixed(12, between(1, 1024))
    heads: int = fixed(12, between(1, 1024))
    patch_size: int = fixed(16, between(1, 1024))
    norm_epsilon: float | None = automatic(POSITIVE)
    positions: str | None = automatic(one_of("sincos", "learned"))
    dtype: str | None = automatic(one_of("bfloat16", "float32"))
    attention: str | None = free(None, one_of("cudnn", "pallas", "xla"))
    fusions: str = free("xla", one_of("pallas", "xla"))


@dataclass(frozen=True)
class ObjectiveSettings:
    """The defaults are the paper's OCL. `_OWN_DEFAULTS` has those in which other objectives differ."""

    name: str = fixed(OCL, one_of(OCL, OCL_PLUS, MAE, *SUPERVISED))
    mask_ratio: float = fixed(0.3, SHARE)
    mask: str = fixed("independent", one_of("independent", "block"))
    kappa: float = fixed(1 / 64, NOT_NEGATIVE)
    final_kappa: float | None = fixed(None, POSITIVE)
    temperature: float = fixed(0.07, POSITIVE)
    contrast_size: int | None = fixed(None, between(2, 2**24))
    shared_centre: float = fixed(0.0, CHANCE)
    separate_crops: bool = fixed(False)
    colour_jitter: float = fixed(0.0, CHANCE)
    greyscale: float = fixed(0.0, CHANCE)
    head_depth: int = fixed(0, between(0, 16))
    head_width: int = fixed(1024, between(2, 32_768))
    head_output: int = fixed(128, between(2, 32_768))
    decoder_width: int | None = fixed(None, between(4, 32_768))
    decoder_depth: int | None = fixed(None, between(1, 1024))
    decoder_heads: int | None = fixed(None, between(1, 1024))

    @classmethod
    def defaults(cls, name: str) -> "ObjectiveSettings":
        return cls(name=name, **_OWN_DEFAULTS.get(name, {}))

    def idle(self) -> list[str]:
        """The settings that have been changed, and that this objective does not use."""
        usual = vars(self.defaults(self.name))
        return [f"objective.{key}" for key, value in vars(self).items() if value != usual[key] and not self.reads(key)]

    def reads(self, key: str) -> bool:
        """Whether the setting `objective.KEY` means anything to this objective."""
        if self.name in SUPERVISED:
            return False
        if self.head_depth < {"head_output": 1, "head_width": 2}.get(key, 0):
            return False
        return key in ("name", "mask_ratio", "mask") or key.startswith("decoder_") == (self.name == MAE)


_OWN_DEFAULTS: dict[str, dict[str, Any]] = {
    OCL_PLUS: {"separate_crops": True, "colour_jitter": 0.4, "greyscale": 0.2, "head_depth": 3},
    MAE: {"mask_ratio": 0.75},
}


@dataclass(frozen=True)
class FinetuneSettings:
    pool: str = fixed("mean", one_of("cls", "mean"))
    layer_decay: float = fixed(0.65, NONZERO_SHARE)
    drop_path: float = fixed(0.1, SHARE)
    rand_augment: float = fixed(9.0, between(0, 10))
    mixup: float = fixed(0.8, NOT_NEGATIVE)
    cutmix: float = fixed(1.0, NOT_NEGATIVE)
    erase: float = fixed(0.25, CHANCE)
    smoothing: float = fixed(0.1, SHARE)


@dataclass(frozen=True)
class TrainSettings:
    batch_size: int = fixed(2048, between(2, 2**24))
    shrink_batch: bool = fixed(False)
    epochs: int | None = fixed(800, between(1, MAX_STEPS))
    steps: int | None = fixed(None, between(1, MAX_STEPS))
    min_steps: int | None = fixed(None, between(1, MAX_STEPS))
    base_learning_rate: float = fixed(1.5e-4, POSITIVE)
    warmup_fraction: float = fixed(0.05, SHARE)
    weight_decay: float = fixed(0.05, NOT_NEGATIVE)
    clip_norm: float | None = fixed(None, POSITIVE)
    microbatch_size: int | None = free(None, between(1, 2**24))
    remat: bool = free(False)
    shard_weights: bool = free(False)
    max_device_hours: float | None = free(None, POSITIVE)

    @property
    def learning_rate(self) -> float:
        """The peak rate, scaled linearly with the batch."""
        return self.base_learning_rate * self.batch_size / 256


@dataclass(frozen=True)
class EvalSettings:
    source: str | None = free(None)
    split: str | None = free(None)
    at_end: bool = free(False)


@dataclass(frozen=True)
class CheckpointSettings:
    every_steps: int = free(0, NOT_NEGATIVE)
    every_minutes: float = free(10.0, NOT_NEGATIVE)
    keep: int = free(3, POSITIVE)
    milestone_every_steps: int | None = free(None, NOT_NEGATIVE)


@dataclass(frozen=True)
class LogSettings:
    every_steps: int = free(50, POSITIVE)
    peak_tflops: float | None = free(None, POSITIVE)
    profile_at_step: int | None = free(None, between(1, MAX_STEPS))


@dataclass(frozen=True)
class MonitorSettings:
    every_steps: int | None = free(None, NOT_NEGATIVE)
    bank_size: int = free(10_000, between(2, 2_000_000))
    query_size: int = free(5_000, between(2, 2_000_000))


@dataclass(frozen=True)
class WatchdogSettings:
    join_seconds: float = free(300.0, Range(lambda value: value >= 1, "1 or more"))
    silence_seconds: float = free(45.0, Range(lambda value: value >= 3, "3 or more"))
    stall_seconds: float = free(600.0, Range(lambda value: value >= 3, "3 or more"))


@dataclass(frozen=True)
class Settings:
    seed: int = fixed(0, between(0, 2**32 - 1))
    init: str | None = fixed(None)
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    objective: ObjectiveSettings = ObjectiveSettings()
    finetune: FinetuneSettings = FinetuneSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    log: LogSettings = LogSettings()
    monitor: MonitorSettings = MonitorSettings()
    watchdog: WatchdogSettings = WatchdogSettings()

    @property
    def supervised(self) -> bool:
        return self.objective.name in SUPERVISED

    @property
    def patches(self) -> int:
        return (self.data.image_size // self.model.patch_size) ** 2

    @property
    def contrastive(self) -> bool:
        return self.objective.name in (OCL, OCL_PLUS)

    @property
    def views(self) -> int:
        """How many sequences the encoder makes of each image."""
        return 2 if self.contrastive else 1

    @property
    def view_patches(self) -> int:
        """Patches in each view, rounded as the authors round them."""
        if self.supervised:
            return self.patches
        return int(self.patches * (1 - self.objective.mask_ratio)) // self.views

    @property
    def crops_each_view(self) -> bool:
        """Whether crops and flips are left to the step, which draws them for each view."""
        return self.contrastive and self.objective.separate_crops

    @property
    def changes_each_view(self) -> bool:
        """Whether the step makes a picture for each view, by cropping or recolouring."""
        objective = self.objective
        return self.contrastive and bool(objective.separate_crops or objective.colour_jitter or objective.greyscale)

    @property
    def input_size(self) -> int:
        """The side of the images that the step gets. Those that it crops come at the scale of evaluation."""
        data = self.data
        is_cropped_later = self.crops_each_view and data.crop
        return math.floor(data.image_size / data.eval_crop_fraction) if is_cropped_later else data.image_size

    @property
    def head_widths(self) -> list[int]:
        """From the encoder's width to that of what is contrasted, through the layers of any projection head."""
        objective = self.objective
        depth = objective.head_depth * self.contrastive
        return [self.model.width, *[objective.head_width] * (depth - 1), *[objective.head_output] * (depth > 0)]

    @property
    def decoder(self) -> tuple[int, int, int]:
        """The width, depth and heads of MAE's decoder: two thirds of the encoder, up to the paper's 512 x 8."""
        model, objective = self.model, self.objective
        width = objective.decoder_width or min(max(round(model.width / 48), 1) * 32, 512, model.width)
        depth = objective.decoder_depth or min(math.ceil(model.depth * 2 / 3), 8)
        heads = max(count for count in range(1, max(width // 32, 1) + 1) if width % count == 0)
        return width, depth, objective.decoder_heads or heads

    @property
    def contrast_size(self) -> int:
        return self.objective.contrast_size or self.train.batch_size

    @property
    def suits_cudnn(self) -> bool:
        """Whether its fused attention takes this dtype and these heads, those of any decoder included."""
        sizes = [self.model.width // self.model.heads]
        if self.objective.name == MAE:
            sizes.append(self.decoder[0] // self.decoder[2])
        return self.model.dtype == "bfloat16" and all(size % 8 == 0 and size <= 128 for size in sizes)

    @property
    def loss_rows(self) -> int:
        """The most rows of the contrastive matrix that a device works on at once."""
        return min(self.train.microbatch_size or _LOSS_ROWS, _LOSS_ROWS)

    def microbatches(self, devices: int) -> tuple[int, int]:
        """How many a device's rows make, and their size: as even as can be, and at most `train.microbatch_size`."""
        rows = self.train.batch_size // devices
        count = math.ceil(rows / (self.train.microbatch_size or rows))
        return count, math.ceil(rows / count)

    def flat(self) -> dict[str, Any]:
        """The values by dotted key."""
        return flatten(dataclasses.asdict(self))

    def used(self) -> dict[str, Any]:
        """The same without those that are unset, or that the objective does not read."""
        return {key: value for key, value in self.flat().items() if value is not None and self.reads(key)}

    def reads(self, key: str) -> bool:
        group, _, name = key.rpartition(".")
        return self.objective.reads(name) if group == "objective" else group != "finetune" or self.supervised

    def replace(self, values: Mapping[str, Any]) -> "Settings":
        """A copy with the given dotted keys changed. Nothing is checked."""
        changes = {
            name: dataclasses.replace(getattr(self, name), **value) if isinstance(value, dict) else value
            for name, value in nest(values).items()
        }
        return dataclasses.replace(self, **changes)


class Spec(NamedTuple):
    type: Any
    optional: bool
    allowed: Range
    kind: str


def _specs(group: Any, prefix: str = "") -> Iterator[tuple[str, Spec]]:
    for item in dataclasses.fields(group):
        if dataclasses.is_dataclass(item.type):
            yield from _specs(item.type, f"{item.name}.")
            continue
        optional = type(None) in typing.get_args(item.type)
        base = typing.get_args(item.type)[0] if optional else item.type
        yield prefix + item.name, Spec(typing.get_origin(base) or base, optional, **item.metadata)


SPECS = dict(_specs(Settings))


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        group, _, name = key.rpartition(".")
        (tree.setdefault(group, {}) if group else tree)[name] = value
    return tree
