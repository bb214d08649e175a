"""Fine-tune a pretrained ResNet-50 on handwritten digits for a few steps, through `fuse`."""

import os

import torch
import torch.nn.functional as F
import transformers as hf
from sklearn.datasets import load_digits

import bnorm
import bnorm.torch

NAME, STEPS, BATCH = "microsoft/resnet-50", 20, 8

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


def batch(rows: torch.Tensor) -> torch.Tensor:
    return F.interpolate(images[rows], size=160, mode="bilinear").repeat(1, 3, 1, 1)


model = bnorm.torch.fuse(model.train())
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step, rows in enumerate(torch.randperm(len(images)).split(BATCH)[:STEPS], 1):
    optimizer.zero_grad()
    loss = model(batch(rows), labels=labels[rows]).loss
    loss.backward()
    optimizer.step()
    if step == 1 or step % 5 == 0:
        print(f"step {step:2}  loss {loss.item():.2f}", flush=True)

optimizer.zero_grad()
print(f"\nThe kernels are {bnorm.explain(batch(rows), activation='relu').backend}.\n")
print(bnorm.torch.compare(model, batch(rows)))
print("\nWith recompute=True:")
print(bnorm.torch.compare(model, batch(rows), recompute=True))
