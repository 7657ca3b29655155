"""A setting that an objective declares as a class attribute."""

import dataclasses
import inspect
import operator
import traceback
import typing
from collections.abc import Sequence
from typing import Any

from ocl.config.settings import Range, Spec
from ocl.config.values import TYPE_WORDS


@dataclasses.dataclass
class Setting:
    """The descriptor that `setting` returns. On an objective, it gives the run's value."""

    default: Any
    help: str
    allowed: Range
    location: str  # the file and line that declare it
    owner: Any = None  # the class that declares it
    name: str = ""

    def __set_name__(self, owner: type, name: str) -> None:
        if self.owner is None:
            self.owner, self.name = owner, name

    def __get__(self, objective: Any, owner: type | None = None) -> Any:
        if objective is None:
            return self
        objective.keys_read.add(self.key)
        return operator.attrgetter(self.key)(objective.settings)

    def with_default(self, default: Any) -> Any:
        """The same setting with another default."""
        return dataclasses.replace(self, default=default)

    @property
    def key(self) -> str:
        """The setting's key on the command line."""
        return f"{getattr(self.owner, 'settings_group', 'objective')}.{self.name}"

    @property
    def spec(self) -> Spec:
        """Its description. Without an annotation, the type is that of the default."""
        is_annotated = self.name in inspect.get_annotations(self.owner)
        annotation = typing.get_type_hints(self.owner)[self.name] if is_annotated else type(self.default)
        spec = Spec.of(annotation, self.default, allowed=self.allowed, help=self.help)
        if spec.type not in TYPE_WORDS:
            raise TypeError(f"{self.name} must be annotated as bool, int, float, str or tuple[float, ...].")
        return spec._replace(optional=spec.optional or self.default is None)


def setting(
    default: Any,
    help: str = "",
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    choices: Sequence[Any] = (),
) -> Any:
    """Declares a setting in the body of an `Objective`. Users give it as `objective.NAME=VALUE`.

    For example, `margin: float = ocl.setting(0.2, "The margin of the loss.", at_least=0)`.
    """
    tests = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "below": operator.lt}
    bounds = {
        word: bound for word, bound in zip(tests, (at_least, above, at_most, below), strict=True) if bound is not None
    }
    words = [f"{word} {bound:,}" for word, bound in bounds.items()]
    if choices:
        words.append(f"one of {', '.join(map(str, choices))}")

    def holds(value: Any) -> bool:
        items = value if isinstance(value, tuple) else (value,)
        in_bounds = all(tests[word](item, bound) for word, bound in bounds.items() for item in items)
        return in_bounds and (not choices or value in choices)

    caller = traceback.extract_stack(limit=2)[0]
    return Setting(default, help, Range(holds, " and ".join(words)), f"{caller.filename}, line {caller.lineno}")
