"""OCL's training step in PyTorch: timm's blocks, each compiled, with bf16 autocast and fused AdamW.

It gets every saving that ocl's step has: only visible patches are projected, both views are one batch, the last
block finishes only CLS, and the residual stream has the compute dtype.
"""

from typing import Any

import torch
from jaxtyping import Float, Int, UInt8
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor
from torch.nn import functional

from ocl.config.settings import Settings
from ocl.model.positions import sincos_positions


class PeerTrainer:
    def __init__(self, settings: Settings, device: str, dtype: str, compiled: bool = True) -> None:
        self.settings, self.device, self._half = settings, device, dtype == "bfloat16"
        model, size = settings.model, settings.data.image_size
        self.vit = VisionTransformer(
            size,
            model.patch_size,
            embed_dim=model.width,
            depth=model.depth,
            num_heads=model.heads,
            num_classes=0,
            pos_embed="none",
        ).to(device)
        self._table = torch.from_numpy(sincos_positions(size // model.patch_size, model.width)[1:]).to(device)
        self._mean, self._std = (
            torch.tensor(values, device=device).repeat_interleave(model.patch_size**2)
            for values in (settings.data.mean, settings.data.std)
        )
        parts: list[Any] = [self._tokens, *self.vit.blocks[:-1], self._last_block, self._loss]
        parts = [torch.compile(part, disable=not compiled) for part in parts]
        self._first, *self._blocks, self._last, self._criterion = parts
        decayed, rest = ([p for p in self.vit.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
        groups = [{"params": decayed, "weight_decay": settings.train.weight_decay}, {"params": rest, "weight_decay": 0}]
        self._optimiser = torch.optim.AdamW(groups, settings.train.learning_rate, (0.9, 0.95), fused=True)

    def step(self, images: UInt8[Tensor, "batch size size 3"]) -> Float[Tensor, ""]:
        order = torch.rand(len(images), self.settings.patches, device=self.device).argsort(dim=1)
        view_patches = int(self.settings.patches * (1 - self.settings.objective.mask_ratio)) // 2
        loss = self.loss(images, order[:, : 2 * view_patches])
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()
        return loss.detach()

    def loss(
        self, images: UInt8[Tensor, "batch size size 3"], visible: Int[Tensor, "batch visible"]
    ) -> Float[Tensor, ""]:
        with torch.autocast(self.device, torch.bfloat16, enabled=self._half):
            x = self._first(images, visible)
            for block in self._blocks:
                x = block(x)
            cls = self._last(x)
        return self._criterion(cls.float())

    def _tokens(
        self, images: UInt8[Tensor, "batch size size 3"], visible: Int[Tensor, "batch visible"]
    ) -> Float[Tensor, "views tokens width"]:
        size, projection = self.settings.model.patch_size, self.vit.patch_embed.proj
        patches = images.unfold(1, size, size).unfold(2, size, size).flatten(3).flatten(1, 2)
        pixels = (patches.take_along_dim(visible[..., None], dim=1) / 255 - self._mean) / self._std
        x = functional.linear(pixels, projection.weight.flatten(1), projection.bias)
        x = (x + self._table[visible]).to(x.dtype).reshape(2 * len(images), -1, x.shape[-1])
        return torch.cat([self.vit.cls_token.to(x.dtype).expand(len(x), -1, -1), x], dim=1)

    def _last_block(self, x: Float[Tensor, "views tokens width"]) -> Float[Tensor, "views width"]:
        block, width = self.vit.blocks[-1], x.shape[-1]
        normed, weight, bias = block.norm1(x), block.attn.qkv.weight, block.attn.qkv.bias
        query = functional.linear(normed[:, :1], weight[:width], bias[:width])
        key, value = functional.linear(normed, weight[width:], bias[width:]).chunk(2, dim=-1)
        heads = (part.unflatten(-1, (block.attn.num_heads, -1)).transpose(1, 2) for part in (query, key, value))
        cls = x[:, 0] + block.attn.proj(functional.scaled_dot_product_attention(*heads).flatten(1))
        return self.vit.norm(cls + block.mlp(block.norm2(cls)))

    def _loss(self, cls: Float[Tensor, "views width"]) -> Float[Tensor, ""]:
        objective = self.settings.objective
        a, b = (
            functional.normalize(cls, dim=-1).unflatten(0, (-1, objective.contrast_size or len(cls) // 2, 2)).unbind(2)
        )
        cosine = a @ b.mT
        logits = 0.5 * (1 + cosine) / (1 + objective.kappa * (1 - cosine)) / objective.temperature
        return -(logits.log_softmax(1) + logits.log_softmax(2)).diagonal(dim1=1, dim2=2).mean() / 2
