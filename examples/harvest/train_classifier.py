"""A side task that trains ResNet18, ResNet50 or VGG19 to tell noisy patterns apart. A step is one batch."""

import argparse
from pathlib import Path

import networks
import torch
from millrace import harvest
from torch.nn import functional

CLASSES = 4


class Classifier(harvest.IterativeTask):
    def __init__(self, network: str, steps: int, batch_size: int, image_size: int) -> None:
        self.network, self.steps, self.batch_size, self.image_size = network, steps, batch_size, image_size
        self.losses: list[float] = []

    def create(self) -> None:
        torch.manual_seed(1)
        self.model = networks.build(self.network, CLASSES, self.image_size)
        self.patterns = torch.randn(CLASSES, 3, self.image_size, self.image_size)
        # Making the first optimizer imports much of PyTorch, which should not be done in a bubble.
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.002)

    def init(self) -> None:
        self.model.to(harvest.device())
        self.patterns = self.patterns.to(harvest.device())

    def step(self) -> bool:
        # Seeded by the step, so that a restored task sees the batches it would have seen.
        torch.manual_seed(len(self.losses))
        labels = torch.arange(self.batch_size, device=self.patterns.device) % CLASSES
        images = self.patterns[labels]
        loss = functional.cross_entropy(self.model(images + 0.3 * torch.randn_like(images)), labels)
        self.optimizer.zero_grad()
        torch.autograd.backward(loss)
        self.optimizer.step()
        self.losses.append(loss.item())
        return len(self.losses) < self.steps

    def save(self, folder: Path) -> None:
        torch.save((self.model.state_dict(), self.losses), folder / "state.pt")

    def restore(self, folder: Path) -> None:
        weights, self.losses = torch.load(folder / "state.pt", map_location=harvest.device())
        self.model.load_state_dict(weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=["resnet18", "resnet50", "vgg19"])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--image-size", type=int, default=224)
    options = parser.parse_args()
    if options.steps < 1 or options.batch_size < 2 or options.image_size < 32:
        parser.error("it needs at least 1 step, 2 images in a batch, and 32 pixels a side")
    torch.set_num_threads(1)
    task = Classifier(options.network, options.steps, options.batch_size, options.image_size)
    harvest.run(task)
    print(f"loss first {task.losses[0]!r} last {task.losses[-1]!r}")


if __name__ == "__main__":
    main()
