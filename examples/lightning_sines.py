"""A Lightning script with one callback added. Run it in two terminals, or on two machines."""

import time

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from peer.integrations.lightning import PeerCallback


class Sines(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))

    def training_step(self, batch):
        time.sleep(0.005)  # stands in for a larger model
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("held_out_loss", nn.functional.mse_loss(self.layers(batch[0]), batch[1]), prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


def sines(count):
    inputs = torch.randn(count, 8)
    return TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))


lightning.seed_everything(0)  # all peers have the same data, and each takes it in an order of its own
training, held_out = (
    DataLoader(sines(3200), batch_size=32, shuffle=True),
    DataLoader(sines(500), batch_size=500),
)
callback = PeerCallback(run="lightning-sines")
trainer = lightning.Trainer(max_epochs=4, devices=1, callbacks=[callback])
trainer.fit(Sines(), training, held_out)

print(f"held-out loss {trainer.callback_metrics['held_out_loss']:.4f}")
print("digest", callback.swarm.digest())
