"""`ocl plan`."""

from typing import Annotated

import typer

from ocl.cli.arguments import Json, Overrides, Recipe
from ocl.cli.output import print_json, print_table, standard_output_kept_clear


def plan(
    recipe: Recipe,
    overrides: Overrides = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="Plan for this many GPUs, not for this machine.")] = None,
    json: Json = False,
) -> None:
    """Show a run's settings, steps, FLOPs and memory. Trains nothing."""
    from ocl.config.recipes import load_settings
    from ocl.config.settings import flatten
    from ocl.plan import plan as make_plan
    from ocl.runs.console import counted

    with standard_output_kept_clear():
        result = make_plan(load_settings(recipe, overrides or []), gpus)
    if json:
        return print_json(result)
    values = flatten({group: values for group, values in result["settings"].items() if group != "finetune"})
    print_table((key, "unset" if value is None else value) for key, value in values.items())
    print()
    lines = {
        "Data": "{examples:,} images, {steps_per_epoch:,} steps an epoch",
        "Length": "{steps:,} steps ({epochs:.4g} epochs), {warmup_steps:,} of them warm-up",
        "Learning rate": "{learning_rate:.3g} at its peak",
        "Model": "{parameters:,} parameters",
        "Views": "2 x {patches_per_view} of {patches} patches: {tokens_per_view} tokens each, with CLS",
        "Negatives": "the other images in a group of {contrast_size:,}",
        "FLOPs a step": "{nominal_flops_per_step:.3g} nominal, {executed_flops_per_step:.3g} executed",
        "FLOPs in all": "{nominal_flops:.3g} nominal, {executed_flops:.3g} executed",
    }
    state, activations = (result[key] / 2**30 for key in ("state_bytes", "activation_bytes"))
    devices = counted(result["devices"], f"{result['device_kind']} device")
    memory = (
        f"about {state + activations:.3g} GiB a device on {devices}: {state:.3g} state, {activations:.3g} activations"
    )
    print_table([*((name, line.format(**result)) for name, line in lines.items()), ("Memory", memory)])
