"""Fine-tune a pretrained ResNet-50 on handwritten digits for a few steps, through `fuse`."""

import os

import torch
import torch.nn.functional as F
import transformers as hf
from sklearn.datasets import load_digits

import bnorm
import bnorm.torch

NAME, STEPS, BATCH, HELD_OUT = "microsoft/resnet-50", 24, 32, 256

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # PyTorch's profiler, which `compare` uses
hf.logging.set_verbosity_error()
hf.logging.disable_progress_bar()
torch.manual_seed(0)
try:
    model = hf.ResNetForImageClassification.from_pretrained(
        NAME, num_labels=10, ignore_mismatched_sizes=True
    )
except OSError as error:
    print(
        f"{NAME} could not be downloaded, so the weights are random: {str(error).splitlines()[0]}"
    )
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=10))

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
images = (pixels.float().view(-1, 1, 8, 8) - 5) / 6
order = torch.randperm(len(images))
held_out, batches = order[:HELD_OUT], order[HELD_OUT:].split(BATCH)[:STEPS]


def batch(rows: torch.Tensor, size: int = 64) -> torch.Tensor:
    return F.interpolate(images[rows], size=size, mode="bilinear").repeat(1, 3, 1, 1)


@torch.no_grad()
def accuracy() -> float:
    guesses = model.eval()(batch(held_out)).logits.argmax(1)
    model.train()
    return (guesses == labels[held_out]).float().mean().item()


model = bnorm.torch.fuse(model.train())
# The classifier starts from nothing, so it learns faster than the layers before it.
body, head = model.resnet.parameters(), model.classifier.parameters()
optimizer = torch.optim.AdamW([{"params": body}, {"params": head, "lr": 1e-2}], 3e-3, fused=True)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
print(f"Before: {accuracy():.0%} of {HELD_OUT} held-out digits are right.")
for step, rows in enumerate(batches, 1):
    optimizer.zero_grad()
    loss = model(batch(rows), labels=labels[rows]).loss
    loss.backward()
    optimizer.step()
    schedule.step()
    if step == 1 or step % 4 == 0:
        print(f"step {step:2}  loss {loss.item():.2f}", flush=True)
# After so few steps, the running statistics still lag behind the weights.
bnorm.torch.recalibrate(model, [batch(rows) for rows in batches[-8:]])
print(f"After: {accuracy():.0%} of them are right.")

optimizer.zero_grad()
x = batch(held_out[:8], size=160)
print(f"\nThe kernels are {bnorm.explain(x, activation='relu').backend}. On 8 images of 160x160:\n")
print(bnorm.torch.compare(model, x))
print("\nWith recompute=True:")
print(bnorm.torch.compare(model, x, recompute=True))
