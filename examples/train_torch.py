"""Trains a small PyTorch model across workers, and resumes from its last checkpoint.

clusterproof run -i hosts.ini --restarts 2 -- python train_torch.py --epochs 3 --checkpoints ckpt
"""

import argparse
import os
import tempfile

import torch
from clusterproof.programs.checkpoints import Checkpoints
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--checkpoints", help="a folder that outlasts the job")
args = parser.parse_args()

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, size = distributed.get_rank(), distributed.get_world_size()
torch.manual_seed(0)

# Your data goes here. These are points, labelled by the ring that they lie in.
points = torch.randn(9600, 2)
data = TensorDataset(points, torch.bucketize(points.norm(dim=1), torch.tensor([0.9, 1.5])))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=max(96 // size, 1), sampler=sampler, num_workers=1)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 3)).to(device))
optimizer = torch.optim.Adam(model.parameters(), 0.01)

# Only the first worker touches the checkpoints, so the folder need not be shared.
checkpoints = Checkpoints(args.checkpoints, sharded=False) if args.checkpoints and rank == 0 else None
with tempfile.TemporaryDirectory() as folder:
    saved = [torch.load(f"{folder}/state.pt", "cpu") if checkpoints and checkpoints.restore(folder) else None]
distributed.broadcast_object_list(saved)
done = saved[0]["epoch"] if saved[0] else 0
if saved[0]:
    model.load_state_dict(saved[0]["model"])
    optimizer.load_state_dict(saved[0]["optimizer"])
print(f"worker {rank} of {size} starts after epoch {done}")

for epoch in range(done + 1, args.epochs + 1):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
    if checkpoints:
        with checkpoints.save(epoch) as folder:
            state = {"epoch": epoch, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, folder / "state.pt")
    print(f"epoch {epoch}: loss {loss.item():.4f}")
print("weights", sum(weights.abs().sum().item() for weights in model.parameters()))
distributed.barrier()  # nobody leaves while the first still saves
distributed.destroy_process_group()
