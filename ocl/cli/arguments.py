"""Arguments that several commands take."""

from typing import Annotated, Literal

import typer

# `--config.key=value` looks like an option, and must reach the settings.
TAKES_SETTINGS = {"ignore_unknown_options": True}

Recipe = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A name from `ocl recipes`, or a Python file with get_config().")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings that override the recipe. `ocl plan` lists them all."),
]
Workdir = Annotated[str, typer.Option(metavar="DIR", help="The run folder: new, empty, or the run to resume.")]
Fork = Annotated[
    str | None, typer.Option(metavar="DIR@STEP", help="Start from another run's checkpoint, with its full state.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
EncoderName = Annotated[
    str, typer.Argument(metavar="ENCODER", help="A run folder, DIR@STEP, an export, a .pth file or hf:OWNER/NAME.")
]
Data = Annotated[str, typer.Option(metavar="SOURCE", help="`digits`, an image folder, a TFDS folder or tfds:NAME.")]
Pool = Annotated[Literal["cls", "mean"], typer.Option(help="The features: CLS, or the mean of the patches.")]
ImageSize = Annotated[
    int | None, typer.Option(min=2, max=4096, metavar="N", help="Another input size. The positions are stretched.")
]
Dtype = Annotated[Literal["float32", "bfloat16"], typer.Option(help="bfloat16 is faster on a GPU, and less exact.")]
WhiteLevel = Annotated[
    float | None, typer.Option(min=1e-6, metavar="N", help="The value that is white in pictures of more than 8 bits.")
]
