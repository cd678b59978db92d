"""A site: one torchrun job is one peer. Start the same line at each site.

torchrun --standalone --nproc-per-node 2 examples/multi_gpu.py [ddp|fsdp]
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import peer

device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else "cpu"
if device != "cpu":
    torch.cuda.set_device(device)
dist.init_process_group("gloo" if device == "cpu" else "nccl")

torch.manual_seed(0)  # the ranks of a sharded model must begin from the same weights
model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
model = fully_shard(model) if "fsdp" in sys.argv else nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

with peer.join(model, optimizer, run="sites", steps=100) as swarm:
    torch.manual_seed(swarm.seed + dist.get_rank())  # the seed is the site's
    while not swarm.done:
        x = torch.randn(32, 8, device=device)
        loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        swarm.log(loss=loss)

if dist.get_rank() == 0:
    print(f"loss {loss.item():.3f}, digest {swarm.digest()}")
dist.destroy_process_group()
