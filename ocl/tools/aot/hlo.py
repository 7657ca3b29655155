"""The kernels and collectives of a compiled program, read from its HLO text in the order in which they run."""

import json
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) \(.*\{\n((?: .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(,.*)?")
_ARRAY = re.compile(r"\b(pred|[a-z]+?(\d+)\w*)\[([\d,]*)\]")
_SCRATCH = re.compile(r"[su]8\[\d+\]")  # a library's workspace, which is among its results
_COLLECTIVE = re.compile(r"all-reduce|all-gather|reduce-scatter|all-to-all|collective-[a-z]+")
_MOVE_NOTHING = ("parameter", "constant", "bitcast", "get-tuple-element", "tuple")


class Shape(NamedTuple):
    """An array in a compiled program."""

    dtype: str
    sizes: tuple[int, ...]
    bytes: int


class Instruction(NamedTuple):
    """One kernel, or one end of a collective.

    Attributes:
        name: Its name in the program.
        opcode: What it is. Each end of a collective that runs beside the kernels ends in `-start` or `-done`.
        operands: The names of its inputs.
        inputs: Their shapes.
        outputs: The shapes of its results.
        scope: The JAX functions and named scopes that it came from.
        flops: The operations of a matrix product, and 0 for anything else.
        repeats: How often the loops around it run it in a step.
    """

    name: str
    opcode: str
    operands: list[str]
    inputs: list[Shape]
    outputs: list[Shape]
    scope: str
    flops: int
    repeats: int

    @property
    def bytes(self) -> int:
        """Each input and each output counts once and whole, even where a kernel reads only a part of it."""
        return sum(shape.bytes for shape in self.inputs + self.outputs)

    @property
    def collective(self) -> str | None:
        """The kind of collective, such as `all-reduce`."""
        match = _COLLECTIVE.match(self.opcode)
        return match[0] if match else None

    def bytes_sent(self, devices: int) -> int:
        """What each device sends for a collective that starts here, if the devices form a ring."""
        given = sum(shape.bytes for shape in self.inputs)
        if self.collective == "all-gather":
            return given * (devices - 1)
        if self.collective == "collective-permute":
            return given
        return given * (devices - 1) // devices * (2 if self.collective == "all-reduce" else 1)


def instructions(hlo: str) -> list[Instruction]:
    """Everything that the program runs. A loop's instructions are listed once, with their `repeats`."""
    found = _COMPUTATION.findall(hlo)
    bodies = {name: body for _, name, body in found}
    return list(_read(next(name for entry, name, _ in found if entry), bodies, repeats=1))


def _read(computation: str, bodies: dict[str, str], repeats: int) -> Iterator[Instruction]:
    results: dict[str, str] = {}
    for match in filter(None, map(_INSTRUCTION.fullmatch, bodies[computation].splitlines())):
        name, result, opcode, arguments, attributes = match.groups("")
        results[name] = result
        if opcode == "while":
            trips = int(_attribute(r'"known_trip_count":\{"n":"(\d+)"', attributes) or 1)
            for part in ("condition", "body"):
                yield from _read(_attribute(part + r"=(%[\w.-]+)", attributes), bodies, repeats * trips)
        elif opcode == "call":
            yield from _read(_attribute(r"to_apply=(%[\w.-]+)", attributes), bodies, repeats)
        elif opcode not in _MOVE_NOTHING:
            operands = re.findall(r"%[\w.-]+", arguments)
            inputs = [shape for operand in operands for shape in _shapes(results.get(operand, ""))]
            outputs = _shapes(_SCRATCH.sub("", result) if opcode == "custom-call" else result)
            if opcode.startswith("async-") and (wrapped := _COLLECTIVE.search(name)):
                opcode = wrapped[0] + opcode.removeprefix("async")
            scope = _attribute(r'op_name="(.*?)"', attributes)
            flops = _flops(attributes, scope, inputs, outputs) if opcode == "custom-call" else 0
            yield Instruction(name, opcode, operands, inputs, outputs, scope, flops, repeats)


def _flops(attributes: str, scope: str, inputs: list[Shape], outputs: list[Shape]) -> int:
    if "cublas" in _attribute(r'custom_call_target="(.*?)"', attributes):
        summed = list(map(int, json.loads(_attribute(r'"lhs_contracting_dimensions":(\[.*?\])', attributes))))
    elif "/matmul_" in scope:  # ocl's own kernels of that name multiply their first input by a matrix
        summed = [1]
    else:
        return 0
    return 2 * math.prod(outputs[0].sizes) * math.prod(inputs[0].sizes[axis] for axis in summed)


def _shapes(text: str) -> list[Shape]:
    arrays = [(dtype, bits, tuple(map(int, re.findall(r"\d+", sizes)))) for dtype, bits, sizes in _ARRAY.findall(text)]
    return [Shape(dtype, sizes, math.prod(sizes) * int(bits or 8) // 8) for dtype, bits, sizes in arrays]


def _attribute(pattern: str, attributes: str) -> str:
    match = re.search(pattern, attributes)
    return match[1] if match else ""
