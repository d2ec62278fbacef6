"""ResNet-18 and ResNet-50 (He et al., 2016), with torchvision's parameter names and shapes."""

from torch import Tensor, nn
from torch.nn.functional import max_pool2d, relu

_STRIDE = 32


def resnet18(classes: int, size: int = 224) -> nn.Module:
    return ResNet(depths=(2, 2, 2, 2), bottleneck=False, classes=classes, size=size)


def resnet50(classes: int, size: int = 224) -> nn.Module:
    return ResNet(depths=(3, 4, 6, 3), bottleneck=True, classes=classes, size=size)


class ResNet(nn.Module):
    """Begins as in Goyal et al. (2017): each block as the identity, and the classifier small."""

    def __init__(self, depths: tuple[int, ...], bottleneck: bool, classes: int, size: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _convolution(3, 64, kernel=7, stride=2), nn.BatchNorm2d(64)
        # The shortcuts see one patch in each 32x32 pixels: of a small image, only a corner.
        gain = 0.0 if size > 2 * _STRIDE else 0.3
        channels, stages = 64, []
        for stage, depth in enumerate(depths):
            blocks = []
            for stride in [2 if stage else 1] + [1] * (depth - 1):
                blocks.append(_Block(channels, 64 << stage, stride, bottleneck, gain))
                channels = blocks[-1].channels
            stages.append(nn.Sequential(*blocks))
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.fc = nn.Linear(channels, classes)
        nn.init.normal_(self.fc.weight, std=0.01)

    def forward(self, x: Tensor) -> Tensor:
        x = max_pool2d(relu(self.bn1(self.conv1(x))), 3, stride=2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        scores: Tensor = self.fc(x.mean(dim=(2, 3)))
        return scores


class _Block(nn.Module):
    def __init__(self, before: int, width: int, stride: int, bottleneck: bool, gain: float) -> None:
        super().__init__()
        self.channels = 4 * width if bottleneck else width
        if bottleneck:
            shapes = [(before, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)]
        else:
            shapes = [(before, width, 3, stride), (width, width, 3, 1)]
        self._depth = len(shapes)
        for number, shape in enumerate(shapes, start=1):
            norm = nn.BatchNorm2d(shape[1])
            self.add_module(f"conv{number}", _convolution(*shape))
            self.add_module(f"bn{number}", norm)
        nn.init.constant_(norm.weight, gain)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1 or before != self.channels:
            projection = _convolution(before, self.channels, 1, stride)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(self.channels))

    def forward(self, x: Tensor) -> Tensor:
        branch = x
        for number in range(1, self._depth + 1):
            branch = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(branch))
            if number < self._depth:
                branch = relu(branch, inplace=True)
        return relu(branch + self.downsample(x), inplace=True)


def _convolution(before: int, after: int, kernel: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(before, after, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return convolution
