"""In the place of sd-scripts, for the race at a tiny size: it takes the steps that it is asked for."""

import sys

import torch

__import__("diffusers")  # by which the race knows that torch is ready
weight = torch.nn.Parameter(torch.zeros(1))
optimizer = torch.optim.SGD([weight])
for _ in range(next(int(word.split("=")[1]) for word in sys.argv if word.startswith("--max_train_steps"))):
    weight.sum().backward()
    optimizer.step()
