"""A small image classifier in plain PyTorch, with healing. It draws its own data: bars that lie or stand.

python examples/plain_loop.py
moro-tui attach runs/bars
"""

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from moro_core import healed_steps

torch.manual_seed(0)
images, stands = torch.randn(2048, 1, 12, 12) / 2, torch.randint(2, (2048,))
images[stands == 0, :, 5, :] += 1
images[stands == 1, :, :, 5] += 1
loader = DataLoader(TensorDataset(images, stands), batch_size=32, shuffle=True)

model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(200, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)


def loss_of(batch: list[Tensor]) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


for done in healed_steps(model, optimizer, loader, loss_of, epochs=3, run_dir="runs/bars", also=[scheduler]):
    if done.ends_epoch:
        scheduler.step()
        print(f"epoch {done.epoch}: loss {done.loss:.3f}")

print(f"accuracy {(model(images).argmax(1) == stands).float().mean():.1%}")
