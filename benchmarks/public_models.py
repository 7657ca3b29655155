"""The features of models on the Hugging Face hub, in ocl and in transformers. It downloads them."""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

import ocl

MODELS = ("facebook/vit-mae-base", "google/vit-base-patch16-224")


def differences(name: str, images: list[Image.Image]) -> dict[str, float]:
    """Relative to the largest feature. Each side prepares the images in its own way."""
    encoder, config = ocl.load_encoder(f"hf:{name}"), transformers.AutoConfig.from_pretrained(name)
    inputs = dict(transformers.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt"))
    if config.model_type == "vit_mae":  # it hides and shuffles patches unless it is told otherwise
        config.mask_ratio = 0.0
        inputs["noise"] = torch.arange(float(encoder.model.shape.grid**2)).repeat(len(images), 1)
    with torch.no_grad():
        tokens = transformers.AutoModel.from_pretrained(name, config=config)(**inputs).last_hidden_state.numpy()
    theirs = {"cls": tokens[:, 0], "mean": tokens[:, 1:].mean(axis=1)}
    return {pool: np.abs(encoder(images, pool) - value).max() / np.abs(value).max() for pool, value in theirs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--model", action="append", metavar="OWNER/NAME")
    options = parser.parse_args()
    images = [Image.open(path).convert("RGB") for path in options.images]
    for name in options.model or MODELS:
        print(name, *(f"{pool} {value:.1e}" for pool, value in differences(name, images).items()), sep="  ")


if __name__ == "__main__":
    main()
