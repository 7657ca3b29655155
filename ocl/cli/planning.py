"""`ocl plan` and `bench`: what a run would need, before it is started."""

from typing import Annotated, Any

import typer

from ocl.cli.arguments import Json, Overrides, Recipe
from ocl.cli.output import print_json, print_table, standard_output_kept_clear
from ocl.runs.console import cost_in_words, counted, duration

_STARVED = 0.9  # of the step's own speed


def plan(
    recipe: Recipe,
    overrides: Overrides = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="Plan for this many GPUs, not for this machine.")] = None,
    gpu_memory: Annotated[
        float | None, typer.Option(min=0.001, max=1e6, metavar="GIB", help="Each GPU's memory. With --gpus, 80.")
    ] = None,
    json: Json = False,
) -> None:
    """Show a run's settings, steps, FLOPs and memory. Trains nothing."""
    from ocl.config.recipes import load_settings
    from ocl.config.settings import flatten
    from ocl.plan import plan as make_plan

    with standard_output_kept_clear():
        settings = load_settings(recipe, overrides or [])
        result = make_plan(settings, gpus, gpu_memory)
    if json:
        return print_json(result)
    values = flatten(result["settings"]).items()
    print_table((key, "unset" if value is None else value) for key, value in values if settings.reads(key))
    print()
    words = {name: counted(result[name], "step") for name in ("steps_per_epoch", "steps")}
    extra = result["trained_parameters"] - result["parameters"]
    lines = {
        "Data": "{examples:,} images, {steps_per_epoch} an epoch",
        "Length": "{steps} ({epochs:.4g} epochs), {warmup_steps:,} of them warm-up",
        "Learning rate": "{learning_rate:.3g} at its peak",
        "Model": "{parameters:,} parameters" + f", and {extra:,} more that are dropped afterwards" * bool(extra),
        "Views": "{views} x {patches_per_view} of {patches} patches: {tokens_per_view} tokens each, with CLS",
        "Negatives": "the other images in a group of {contrast_size:,}" * settings.contrastive,
        "FLOPs a step": "{nominal_flops_per_step:.3g} nominal, {executed_flops_per_step:.3g} executed",
        "FLOPs in all": "{nominal_flops:.3g} nominal, {executed_flops:.3g} executed",
    }
    print_table([*((name, line.format(**result | words)) for name, line in lines.items() if line), *_memory(result)])


def _memory(result: dict[str, Any]) -> list[tuple[str, str]]:
    from ocl.model.memory import as_overrides

    total, state, activations, data, usable = (
        f"{result[f'{name}_bytes'] / 2**30:.3g}" for name in ("memory", "state", "activation", "data", "usable")
    )
    changes, room = result["suggested_settings"], f"the {usable} GiB that JAX may use"
    if changes is None:
        verdict = f"no: even in microbatches it needs more than {room}"
    else:
        verdict = f"not safely in {room}: add {as_overrides(changes)}" if changes else f"yes, in {room}"
    parts = f"{state} state, {activations} activations, {data} data"
    return [("Memory", f"about {total} GiB a device on {_devices(result)}: {parts}"), ("Fits", verdict)]


def bench(
    recipe: Recipe,
    overrides: Overrides = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to measure each speed for.")] = 5,
    json: Json = False,
) -> None:
    """Time the step and the input on this machine, and project the whole run. Writes nothing."""
    from ocl.config.recipes import load_settings

    with standard_output_kept_clear():
        settings = load_settings(recipe, overrides or [])
        from ocl.bench import bench as measure

        result = measure(settings, seconds)
    if json:
        return print_json(result)
    step, alone, both = (result[f"{name}images_per_second"] for name in ("step_", "input_", ""))
    rows = [
        ("Measured on", f"{_devices(result)}, in {result['dtype']}, at batch {result['batch_size']:,}"),
        ("Compiling", duration(result["compile_seconds"])),
        ("Step", f"{step:,.0f} images/s, on random images"),
    ]
    if alone is None:
        rows.append(("Input", "not measured, as the data is not here: the projection takes it to keep up"))
    else:
        source = "kept on the devices" if result["on_device"] else f"with {counted(result['workers'], 'worker')}"
        advice = ": more cores, or a smaller copy from `ocl data pack`, would help" * (both < _STARVED * step > alone)
        rows.append(("Input", f"{alone:,.0f} images/s, {source}"))
        rows.append(("Together", f"{both:,.0f} images/s, {both / step:.0%} of the step's speed{advice}"))
    share = result["utilisation"]
    of_peak = f"{share:.0%} of its peak" if share else "of an unknown peak (log.peak_tflops gives it)"
    hours = cost_in_words({key.removeprefix("projected_"): value for key, value in result.items()})
    rows.append(("Utilisation", f"{result['tflops']:.3g} TFLOP/s a device, {of_peak}"))
    rows.append(("Projected", f"{hours} for {counted(result['steps'], 'step')}, without monitors and checkpoints"))
    print_table(rows)


def _devices(result: dict[str, Any]) -> str:
    return counted(result["devices"], f"{result['device_kind']} device")
