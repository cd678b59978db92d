"""LoRA fine-tuning of distilgpt2. Only the adapter travels. Run it in two terminals, or on two machines."""

import argparse
import sysconfig
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from peer.integrations.transformers import PeerCallback

BASE = "distilbert/distilgpt2"


def adapted(base, rank=8):
    config = LoraConfig(r=rank, lora_alpha=4 * rank, target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(base, config)


def read_text(path):
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    if path is None:
        return "\n".join(file.read_text(encoding="utf-8")[:4000] for file in library)
    return path.read_text(encoding="utf-8-sig")


def split(text, length, held_out):
    """Pieces of `length` tokens: those to train on, and `held_out` more from all over the text."""
    tokens = AutoTokenizer.from_pretrained(BASE)(text, verbose=False)["input_ids"]
    stride = len(tokens) // length // held_out
    if stride < 2:
        raise SystemExit(f"the text has {len(tokens)} tokens, and {2 * length * held_out} are needed")
    samples = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).unfold(0, length, length)]
    return [sample for index, sample in enumerate(samples) if index % stride], samples[::stride][:held_out]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file; default: some of Python's own library")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=64, help="tokens in a sample")
    parser.add_argument("--held-out", type=int, default=32, help="samples to evaluate on")
    parser.add_argument("--output", default="lora")
    options = parser.parse_args()

    training, held_out = split(read_text(options.text), options.length, options.held_out)
    callback = PeerCallback(run="lora")
    trainer = Trainer(
        model=adapted(AutoModelForCausalLM.from_pretrained(BASE)),
        args=TrainingArguments(
            options.output,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            learning_rate=2e-3,
            logging_steps=20,
            label_names=["labels"],
            prediction_loss_only=True,
        ),
        train_dataset=training,
        eval_dataset=held_out,
        callbacks=[callback],
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    trainer.save_model()  # the adapter, for PeftModel.from_pretrained

    print(f"held-out loss {trainer.evaluate()['eval_loss']:.4f}, from {before:.4f}")
    print("digest", callback.swarm.digest())


if __name__ == "__main__":
    main()
