"""ResNet18, ResNet50 (He et al., 2015) and VGG19 (Simonyan and Zisserman, 2014)."""

from torch import Tensor, nn


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Residual(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            body = [convolution(inputs, width, 1), nn.ReLU(), convolution(width, width, 3, stride), nn.ReLU()]
            self.body = nn.Sequential(*body, convolution(width, self.outputs, 1))
        else:
            self.body = nn.Sequential(
                convolution(inputs, width, 3, stride), nn.ReLU(), convolution(width, width, 3)
            )
        same_shape = stride == 1 and inputs == self.outputs
        self.shortcut = nn.Identity() if same_shape else convolution(inputs, self.outputs, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        total: Tensor = self.body(images) + self.shortcut(images)
        return total.relu()


def resnet(depths: tuple[int, ...], bottleneck: bool, classes: int) -> nn.Module:
    layers = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for level, depth in enumerate(depths):
        for place in range(depth):
            block = Residual(channels, 64 << level, 2 if level > 0 and place == 0 else 1, bottleneck)
            layers.append(block)
            channels = block.outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


def vgg19(classes: int, image_size: int) -> nn.Module:
    layers: list[nn.Module] = []
    channels = 3
    for width, depth in ((64, 2), (128, 2), (256, 4), (512, 4), (512, 4)):
        for _ in range(depth):
            layer = nn.Conv2d(channels, width, 3, padding=1)
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            layers += [layer, nn.ReLU()]
            channels = width
        layers.append(nn.MaxPool2d(2))
    layers.append(nn.Flatten())
    for inputs in (channels * (image_size // 32) ** 2, 4096):
        layers += [nn.Linear(inputs, 4096), nn.ReLU(), nn.Dropout()]
    return nn.Sequential(*layers, nn.Linear(4096, classes))


def build(name: str, classes: int, image_size: int) -> nn.Module:
    if name == "vgg19":
        return vgg19(classes, image_size)
    return resnet((3, 4, 6, 3), True, classes) if name == "resnet50" else resnet((2, 2, 2, 2), False, classes)
