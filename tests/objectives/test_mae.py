import sys

import jax
import numpy as np
import pytest

from ocl.config.recipes import load_settings
from ocl.model.ops.attention import reference_attention
from ocl.model.positions import sincos_positions
from ocl.objectives.registry import create_objective
from ocl.objectives.views import example_keys
from ocl.train.memory import count_values
from tests.support.models import disturbed, pictures, relative_error, small_settings
from tests.support.numpy_ocl import MEAN, STD
from tests.support.steps import batch_of

SIZES = "objective.decoder_width=16", "objective.decoder_depth=2", "objective.decoder_heads=2"
IMAGES = pictures(6)


def peer(settings):
    from transformers import ViTMAEConfig, ViTMAEForPreTraining

    model, (width, depth, heads) = settings.model, create_objective(settings).chosen_settings().values()
    config = ViTMAEConfig(
        hidden_size=model.width, num_hidden_layers=model.depth, num_attention_heads=model.heads,
        intermediate_size=4 * model.width, image_size=settings.data.image_size, patch_size=model.patch_size,
        decoder_hidden_size=width, decoder_num_hidden_layers=depth, decoder_num_attention_heads=heads,
        decoder_intermediate_size=4 * width, mask_ratio=settings.objective.mask_ratio, norm_pix_loss=True,
        layer_norm_eps=1e-6, attn_implementation="eager",
    )  # fmt: skip
    return ViTMAEForPreTraining(config)


def in_our_layout(tensors, part, name):
    """One of our weights, or its gradient, from transformers' tensors."""
    words = {
        "encoder": {"patch_embed": "embeddings.patch_embeddings.projection", "cls_token": "embeddings.cls_token",
                    "blocks": "layers", "norm": "layernorm"},
        "decoder": {"embed": "decoder_embed", "blocks": "decoder_layers", "norm": "decoder_norm",
                    "predict": "decoder_pred"},
    }[part] | {"norm1": "layernorm_before", "norm2": "layernorm_after", "qkv": "attention.{}_proj",
               "proj": "attention.o_proj", "fc1": "mlp.fc1", "fc2": "mlp.fc2", "kernel": "weight",
               "scale": "weight"}  # fmt: skip
    theirs = ".".join(["vit" if part == "encoder" else part, *(words.get(word, word) for word in name.split("."))])
    tensor = np.concatenate([tensors[theirs.format(each)].numpy() for each in ("qkv" if "qkv" in name else "-")])
    if tensor.ndim == 4:
        return tensor.transpose(2, 3, 1, 0).reshape(-1, len(tensor))
    return tensor.T if tensor.ndim == 2 else tensor.reshape(-1)


@pytest.mark.slow
def test_the_loss_and_every_gradient_match_transformers():
    import torch

    torch.manual_seed(0)
    settings = small_settings("objective.name=mae", *SIZES)
    model, objective = peer(settings), create_objective(settings)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    for table in (model.vit.embeddings.position_embeddings, model.decoder.decoder_pos_embed):
        table.data = torch.tensor(sincos_positions(4, table.shape[2]))[None]  # only its checkpoints hold the tables
    keys = example_keys(0, 0, np.arange(len(IMAGES)))
    noise = np.argsort(objective.patch_order(keys), axis=1)  # transformers keeps the patches of the least noise
    pixels = torch.tensor((IMAGES / 255 - MEAN) / STD).float().permute(0, 3, 1, 2)
    expected = model(pixels, noise=torch.tensor(noise).float())
    expected.loss.backward()
    assert expected.mask.sum(axis=1).tolist() == [12] * len(IMAGES)

    def converted(tensors):
        parts = objective.init_params().items()
        return {part: {name: in_our_layout(tensors, part, name) for name in names} for part, names in parts}

    params = converted(model.state_dict())
    gradients = converted({name: parameter.grad for name, parameter in model.named_parameters()})
    loss, ours = jax.jit(
        jax.value_and_grad(lambda params: objective.forward(params, {}, batch_of(IMAGES), keys).mean())
    )(params)
    errors = [
        relative_error(loss, expected.loss.item()),
        *jax.tree.leaves(jax.tree.map(relative_error, ours, gradients)),
    ]
    print("largest error", max(errors))
    assert max(errors) < 1e-4
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    assert sum(weight.size for weight in jax.tree.leaves(params)) == count_values(objective.abstract_params) == trained


@pytest.mark.slow
def test_the_flops_are_those_that_pytorch_counts_with_the_decoder():
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    settings = small_settings("objective.name=mae", *SIZES)
    with FlopCounterMode(display=False) as counter:
        peer(settings)(torch.zeros(8, 3, 16, 16))
    # transformers projects the 12 hidden patches too, before it drops them.
    assert 8 * create_objective(settings).flops().nominal == 3 * (counter.get_total_flops() - 8 * 12 * 2 * 48 * 24)


def test_the_prediction_does_not_see_the_hidden_pixels():
    objective = create_objective(small_settings("objective.name=mae", "model.depth=1"))
    params = {part: disturbed(weights) for part, weights in objective.init_params().items()}
    order = np.tile(np.arange(16), (len(IMAGES), 1))  # only the top row of patches is visible
    mirrored = IMAGES.reshape(-1, 16, 4, 4, 3)[:, :, :, ::-1].reshape(IMAGES.shape)  # each patch keeps its statistics
    hidden_changed = np.concatenate([IMAGES[:, :4], mirrored[:, 4:]], axis=1)
    plain, same, other = (
        jax.jit(objective.reconstruct)(params, each, order) for each in (IMAGES, hidden_changed, mirrored)
    )
    assert relative_error(same, np.asarray(plain)) < 1e-5 < relative_error(other, np.asarray(plain))


@pytest.mark.parametrize(
    ("recipe", "decoder"),
    [("vit_l16", (512, 8, 16)), ("vit_b16", (512, 8, 16)), ("cifar10", (128, 4, 4)), ("digits", (32, 2, 1))],
)
def test_the_decoder_scales_with_the_encoder_up_to_the_published_one(recipe, decoder):
    assert tuple(create_objective(load_settings(recipe, ["objective.name=mae"])).chosen_settings().values()) == decoder


def test_a_gpus_dtype_and_padding_give_nearly_the_same_errors(monkeypatch):
    # For cuDNN, the 5 and 17 tokens are padded to 6 and 18.
    monkeypatch.setattr(sys.modules[reference_attention.__module__], "cudnn_attention", reference_attention)
    settings = small_settings("objective.name=mae", "model.depth=1")
    params = {part: disturbed(weights) for part, weights in create_objective(settings).init_params().items()}
    plain, padded, half = (
        jax.jit(create_objective(settings.replace(changes)).forward)(
            params, {}, batch_of(IMAGES), example_keys(0, 0, np.arange(6))
        )
        for changes in ({}, {"model.attention": "cudnn"}, {"model.attention": "cudnn", "model.dtype": "bfloat16"})
    )
    assert relative_error(padded, np.asarray(plain)) < 1e-6 < relative_error(half, np.asarray(plain)) < 0.02
