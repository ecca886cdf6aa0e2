"""A new head on a frozen image model from timm. Only the head trains, travels and is attacked.

pip install '.[finetune]'
python -m dl.main model=examples/finetune_images.py:Head partition=iid rounds=30 eval.every=30
"""

import timm
import torch
from torch import nn


class Head(nn.Module):
    def __init__(
        self, shape, classes, backbone="resnet18.a1_in1k", size: int = 64, pretrained: bool = True
    ):
        super().__init__()
        self.resize = nn.Upsample((size, size), mode="bilinear")
        self.backbone = timm.create_model(backbone, pretrained, num_classes=0, in_chans=shape[0])
        self.backbone.requires_grad_(False).eval()
        width = self.backbone(torch.zeros(1, shape[0], size, size)).shape[1]
        self.head = nn.Sequential(
            nn.LayerNorm(width, elementwise_affine=False), nn.Linear(width, classes)
        )

    def train(self, mode=True):
        """In training mode the backbone's BatchNorm statistics would change, and so be sent."""
        super().train(mode)
        self.backbone.eval()
        return self

    def forward(self, images):
        return self.head(self.backbone(self.resize(images)))
