"""Trains a tiny language model with DistributedDataParallel, and resumes on any number of ranks.

    torchrun --nproc-per-node 2 examples/torch_ddp.py CONFIG.yaml --checkpoints checkpoints --steps 100

The config may have any layout of tokens, such as `text`, `kani` or `orpheus`. Run it again to continue.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn import functional

import jaxdata
from jaxdata.torch import Loader, attention_mask


class Model(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int = 64, heads: int = 4) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.attention, self.heads = nn.Linear(width, 3 * width), heads
        self.output = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, vocabulary)
        )

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor, segments: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions(positions)
        query, key, value = self.attention(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, attention_mask(segments))
        return self.output(x + attended.transpose(1, 2).flatten(2))


def train(args: argparse.Namespace, device: torch.device) -> None:
    pipeline = jaxdata.Pipeline.from_config(args.config)
    loader = Loader(pipeline, device=device, convention="maxtext")  # shifted targets and a loss mask, for any layout
    torch.manual_seed(0)
    longest = max(length for _, length in pipeline.shapes)  # of all stages
    model = nn.parallel.DistributedDataParallel(Model(args.vocabulary, longest).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def checkpoint() -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "loader": loader}

    # A checkpoint is whole once it has its .metadata file.
    if saved := sorted(args.checkpoints.glob("step-*/.metadata")):
        dcp.load(state := checkpoint(), checkpoint_id=saved[-1].parent)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    first = loader.state_dict()["step"]
    for step, batch in zip(range(first, args.steps), loader, strict=False):
        logits = model(batch["inputs"], batch["inputs_position"], batch["inputs_segmentation"])
        has_loss = batch["targets_segmentation"] != 0
        losses = functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="none")
        own = losses @ has_loss.flatten().float()
        # The mean is over the global batch, so it does not depend on the ranks. DDP divides by their number.
        totals = torch.stack([own.detach(), has_loss.sum()])
        dist.all_reduce(totals)
        (own * dist.get_world_size() / totals[1]).backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step} loss {totals[0] / totals[1]:.5f} targets {totals[1]:.0f}", flush=True)

    if (reached := loader.state_dict()["step"]) > first:
        dcp.save(checkpoint(), checkpoint_id=args.checkpoints / f"step-{reached:09}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("--checkpoints", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=100, help="stop and save before this step")
    parser.add_argument("--vocabulary", type=int, default=50257)
    args = parser.parse_args()

    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(args, device)  # DDP must be gone before its process group, or gloo can hang at exit
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
