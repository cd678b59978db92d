"""A small byte-level GPT-2 with one callback added. Run it in two terminals, or on two machines."""

import argparse
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from peer.integrations.transformers import PeerCallback

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, default=argparse.__file__, help="default: Python's argparse.py")
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--output", default="byte-gpt")
options = parser.parse_args()

pieces = torch.tensor(list(options.text.read_bytes())).unfold(0, 64, 64)
samples = [{"input_ids": piece, "labels": piece} for piece in pieces]
config = GPT2Config(
    vocab_size=256, n_positions=64, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
)
callback = PeerCallback(run="byte-gpt")
trainer = Trainer(
    model=GPT2LMHeadModel(config),
    args=TrainingArguments(options.output, max_steps=options.steps, learning_rate=3e-3, logging_steps=50),
    train_dataset=[sample for index, sample in enumerate(samples) if index % 20],
    eval_dataset=samples[::20],
    callbacks=[callback],
)
trainer.train()
trainer.save_model()

print(f"held-out loss {trainer.evaluate()['eval_loss']:.4f}")
print("digest", callback.swarm.digest())
