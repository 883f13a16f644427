"""A small GPT as a list of layers, and text for it to learn, shared by the two training scripts."""

import argparse
import os

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 256
MICRO_BATCHES = 4


class Embedding(nn.Module):
    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(0.1 * torch.randn(context, width))

    def forward(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self.tokens(tokens) + self.positions
        return embedded


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, state: Tensor) -> Tensor:
        query, key, value = self.project(state).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        heard = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        state = state + self.merge(heard.transpose(1, 2).flatten(2))
        state = state + self.feed_forward(state)
        return state


def layers(options: argparse.Namespace) -> list[nn.Module]:
    """The same weights on every rank. The embedding and the head are part of the first and last layers."""
    torch.manual_seed(1)
    blocks: list[nn.Module] = [Block(options.width) for _ in range(options.layers)]
    blocks[0] = nn.Sequential(Embedding(options.width, options.context), blocks[0])
    blocks[-1] = nn.Sequential(blocks[-1], nn.LayerNorm(options.width), nn.Linear(options.width, VOCABULARY))
    return blocks


def loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def batch(random: torch.Generator, rows: int, context: int) -> tuple[Tensor, Tensor]:
    """Rows that count upwards from a random start, and each position's next token."""
    tokens = (torch.randint(VOCABULARY, (rows, 1), generator=random) + torch.arange(context + 1)) % VOCABULARY
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--steps", type=int, default=100)
    flags.add_argument("--replicas", type=int, default=1, help="data-parallel copies of the pipeline")
    flags.add_argument("--layers", type=int, default=4)
    flags.add_argument("--width", type=int, default=256)
    flags.add_argument("--context", type=int, default=64)
    flags.add_argument("--micro-batch", type=int, default=4)
    flags.add_argument("--no-harvest", action="store_true")
    return flags


def claim_device() -> torch.device:
    """A GPU for each rank if there are enough, and otherwise one core each."""
    rank = int(os.environ["LOCAL_RANK"])
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(rank)
        return torch.device("cuda", rank)
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})
    torch.set_num_threads(1)
    return torch.device("cpu")
