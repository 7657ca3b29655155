"""`ocl export` and `embed`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from ocl.cli.arguments import Data, Dtype, EncoderName, ImageSize, Json, Pool, Soap, WhiteLevel
from ocl.cli.output import print_json, print_skipped, print_table, standard_output_kept_clear

if TYPE_CHECKING:
    from ocl.encoders.load import Encoder

Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what an earlier command wrote there.")]


def export(
    encoder: EncoderName,
    to: Annotated[Literal["timm", "transformers", "mae"], typer.Option(help="The layout.")],
    out: Annotated[Path, typer.Option(metavar="PATH", help="A new folder, or for mae a .pth file.")],
    with_head: Annotated[bool, typer.Option("--with-head", help="Keep a fine-tuned model's classifier.")] = False,
    soap: Soap = None,
    image_size: ImageSize = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Write an encoder for PyTorch, with a model card."""
    import jax

    jax.config.update("jax_platforms", "cpu")  # the GPUs may be busy with the run itself
    from ocl.encoders.export import export as write

    with standard_output_kept_clear():
        result = write(encoder, to, out, with_head, overwrite, image_size, soap)
    if json:
        return print_json(result)
    difference, step = result["max_difference"], "" if result["step"] is None else f" at step {result['step']}"
    checked = "not loaded back" if difference is None else f"largest difference {difference:.1e} of the largest value"
    rows = [("Exported", f"{result['encoder']}{step}"), ("To", f"{result['out']} ({to})"), ("In PyTorch", checked)]
    print_table([*rows, ("Model card", f"{result['card']} has the lines that load it")])


def embed(
    encoder: EncoderName,
    data: Data,
    out: Annotated[Path, typer.Option(metavar="NPZ", help="The file to write.")],
    split: Annotated[str | None, typer.Option(metavar="NAME", help="One split. Default: all of them.")] = None,
    pool: Pool = "cls",
    soap: Soap = None,
    image_size: ImageSize = None,
    white_level: WhiteLevel = None,
    dtype: Dtype = "float32",
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Write the features of a source's images to an .npz file."""
    from ocl.evaluate import embed as embedding
    from ocl.evaluate.protocols import cost_of
    from ocl.runs.clock import Clock, process_age
    from ocl.runs.console import cost_in_words, counted

    clock, out = Clock(process_age()), out.expanduser()
    with standard_output_kept_clear():
        embedding.check_out(out, overwrite)
        loaded = open_encoder(encoder, data, image_size, white_level, dtype, soap)
        result = embedding.embed(loaded, data, split, pool, out)
    result["cost"] = cost_of(loaded, clock)
    if json:
        return print_json(result)
    print(f"Wrote {result['width']} features for each of {counted(result['examples'], 'image')} to {out}.")
    print(f"That took {cost_in_words(result['cost'])}.")
    print_skipped(result["skipped"])


def open_encoder(
    name: str, data: str, image_size: int | None, white_level: float | None, dtype: str, soap: Path | None
) -> "Encoder":
    """A mistyped source is refused before any weights are fetched."""
    from ocl.data.sources import locate
    from ocl.encoders.load import Encoder, load_model
    from ocl.encoders.soap import with_soap

    locate(data)
    return Encoder(with_soap(load_model(name), soap).at_size(image_size).with_white(white_level), dtype)
