"""Trains a small network to tell how a picture was turned, on any number of ranks.

    torchrun --nproc-per-node 2 examples/train.py lake images

Kill it at any time. The same command goes on at the batch after its last checkpoint.
"""

import argparse
import os
from pathlib import Path

import blobflow
import torch
from torch import distributed, nn

parser = argparse.ArgumentParser()
parser.add_argument("warehouse")
parser.add_argument("table")
parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
parser.add_argument("--epochs", type=int, default=2)
flags = parser.parse_args()

distributed.init_process_group("gloo")
torch.manual_seed(0)
loader = blobflow.Loader(
    warehouse=flags.warehouse,
    table=flags.table,
    select=["_ROW_ID"],
    batch_size=16,
    shuffle=True,
    resize=32,
    pixels=True,
    random_crop=0.5,
)
layers = [nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Flatten()]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers, nn.Linear(32 * 7 * 7, 4)))
optimizer = torch.optim.Adam(model.parameters())
parts = {"model": model, "optimizer": optimizer, "loader": loader}
if flags.checkpoint.exists():
    for name, state in torch.load(flags.checkpoint).items():
        parts[name].load_state_dict(state)

for epoch in range(loader.epoch, flags.epochs):
    loader.set_epoch(epoch)
    for step, batch in enumerate(loader, 1):
        images = torch.from_numpy(batch["blob"]).permute(0, 3, 1, 2) / 255
        turns = (torch.tensor(batch["_ROW_ID"], dtype=torch.long) + epoch) % 4
        for count in (1, 2, 3):
            images[turns == count] = images[turns == count].rot90(count, (2, 3))
        loss = nn.functional.cross_entropy(model(images), turns)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0 and loader.rank == 0:
            torch.save(
                {name: part.state_dict() for name, part in parts.items()},
                draft := f"{flags.checkpoint}.new",
            )
            os.replace(draft, flags.checkpoint)
            print(f"epoch {epoch}: loss {loss.item():.3f}, saved", flush=True)

if loader.rank == 0:
    print(f"sum of weights: {sum(it.double().sum().item() for it in model.parameters())!r}")
loader.close()
distributed.destroy_process_group()
