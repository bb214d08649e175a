"""An ordinary PyTorch script. It trains a small MobileNet on scanned handwritten digits."""

import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

EPOCHS, BATCH, HELD_OUT, SIZE = 2, 32, 357, 48


def unit(inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def block(inputs: int, outputs: int, stride: int) -> nn.Module:
    wide = 4 * inputs
    return nn.Sequential(unit(inputs, wide), unit(wide, wide, 3, stride, wide), unit(wide, outputs))


torch.manual_seed(0)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
images = F.interpolate(pixels.float().view(-1, 1, 8, 8) / 16, size=SIZE, mode="bilinear")
held_out, training = torch.randperm(len(images)).split([HELD_OUT, len(images) - HELD_OUT])

model = nn.Sequential(
    *(unit(1, 16, 3), block(16, 24, 2), block(24, 32, 2), block(32, 64, 2), block(64, 64, 1)),
    *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
)
optimizer = torch.optim.AdamW(model.parameters())
steps = EPOCHS * len(training) // BATCH
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)

start = time.perf_counter()
for _ in range(EPOCHS):
    for rows in training[torch.randperm(len(training))].split(BATCH):
        optimizer.zero_grad()
        F.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
        schedule.step()
seconds = time.perf_counter() - start

with torch.no_grad():
    is_right = model.eval()(images[held_out]).argmax(1) == labels[held_out]
print(
    f"{steps} steps in {seconds:.1f} s, and {is_right.float().mean():.1%} right on held-out digits"
)
