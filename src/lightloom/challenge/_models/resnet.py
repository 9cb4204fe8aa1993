"""Residual networks with timm's parameter names, so that its weights load without timm."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from lightloom._errors import RunError

IMAGENET_MODEL = "timm/resnet18.a1_in1k"


class BasicBlock(nn.Module):
    """Two 3×3 convolutions and a shortcut. A block that changes the width halves the size."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.stride = 1 if in_channels == out_channels else 2
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, self.stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.downsample = nn.Sequential()
        if self.stride > 1:
            self.downsample.append(nn.Conv2d(in_channels, out_channels, 1, bias=False))
            self.downsample.append(nn.BatchNorm2d(out_channels))

    def forward(self, maps: Tensor) -> Tensor:
        hidden = self.bn1(self.conv1(maps)).relu_()
        residual: Tensor = self.bn2(self.conv2(hidden))
        # Subsampling replaces the 1×1 convolution's stride. With a stride and fewer than 16
        # channels, oneDNN's weight gradient writes out of bounds (uxlfoundation/oneDNN#6035).
        shortcut = self.downsample(maps[:, :, :: self.stride, :: self.stride])
        return residual.add_(shortcut).relu_()


class ResNet(nn.Sequential):
    """Map images to globally pooled features, through two blocks of each width.

    The defaults give ResNet-18 without its classifier. With `small_images`, the stem is a 3×3
    convolution without pooling.
    """

    def __init__(
        self,
        in_channels: int = 3,
        widths: tuple[int, ...] = (64, 128, 256, 512),
        small_images: bool = False,
    ) -> None:
        super().__init__()
        kernel_size = 3 if small_images else 7
        self.conv1 = nn.Conv2d(in_channels, widths[0], kernel_size, 2, kernel_size // 2, bias=False)
        self.bn1 = nn.BatchNorm2d(widths[0])
        self.maxpool = nn.Identity() if small_images else nn.MaxPool2d(3, 2, 1)
        self.act1 = nn.ReLU(inplace=True)
        for number, (in_width, width) in enumerate(pairwise((widths[0], *widths)), 1):
            stage = nn.Sequential(BasicBlock(in_width, width), BasicBlock(width, width))
            self.add_module(f"layer{number}", stage)
        self.global_pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.to(memory_format=torch.channels_last)

    @torch.no_grad()
    def scale_output(self, factor: float) -> None:
        """Multiply the output by a positive `factor`, by rescaling weights of the last stage."""
        *_, last_stage, _ = self.children()
        first_block, last_block = last_stage.children()
        assert isinstance(first_block, BasicBlock)
        assert isinstance(last_block, BasicBlock)
        # ReLU and average pooling commute with a positive factor. These three layers produce the
        # terms of the stage's sums, and only `conv1` must see its input at the old scale.
        for batch_norm in (first_block.bn2, first_block.downsample[1], last_block.bn2):
            for parameter in batch_norm.parameters():
                parameter.mul_(factor)
        last_block.conv1.weight.div_(factor)


def download_imagenet_weights() -> dict[str, Tensor]:
    """Return ResNet-18's weights without its classifier, from the Hugging Face Hub or its cache."""
    from safetensors.torch import load_file

    advice = "or choose the settings backbone=shallow and pretraining=train"
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise RunError(
            f"{IMAGENET_MODEL} comes from Hugging Face: install Lightloom's `hub` extra, {advice}"
        ) from None
    try:
        weights = load_file(hf_hub_download(IMAGENET_MODEL, "model.safetensors"))
    except OSError as error:
        reason = str(error).partition("\n")[0]
        raise RunError(
            f"cannot download {IMAGENET_MODEL} from Hugging Face ({reason}): go online, {advice}"
        ) from None
    return {name: weight for name, weight in weights.items() if not name.startswith("fc.")}
