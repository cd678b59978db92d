"""An ordinary training loop with `peer.join` added. Run it in two terminals, or on two machines."""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import peer

inputs = torch.randn(2000, 8)  # each peer has data of its own
loader = DataLoader(TensorDataset(inputs, inputs.sin().sum(1, keepdim=True)), batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)

with peer.join(model, optimizer, run="sines", steps=1000, scheduler=scheduler) as swarm:
    for x, y in swarm.batches(loader):
        loss = nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(0.005)  # stands in for a larger model
        if swarm.every(200):
            print(f"step {swarm.step}: loss {swarm.average(loss.item()):.4f} over {len(swarm.members)} peers")

print("digest", swarm.digest())
