"""Small torch models: the toy linear classifier, and a convolutional network."""

import torch
from support.models import SHAPE

from blindprobe.testing.toy import GRAY, get_class_patterns


class Linear(torch.nn.Module):
    """The toy classifier, with the optional modules `before` and `after` applied to its input and output.

    An adversarial linf perturbation of `make_image(label, margin)` must be larger than `margin` levels.
    """

    def __init__(self, before=None, after=None, shape=SHAPE):
        super().__init__()
        weights = torch.tensor(get_class_patterns(shape), dtype=torch.float32).permute(0, 3, 1, 2).flatten(1)
        self.register_buffer("weights", weights / weights.shape[1])
        self.before, self.after = before or torch.nn.Identity(), after or torch.nn.Identity()

    def forward(self, inputs):
        return self.after((self.before(inputs * 255) - GRAY).flatten(1) @ self.weights.T)


def build_small_network(seed=0):
    torch.manual_seed(seed)
    layers = [torch.nn.Conv2d(3, 8, 3, 2), torch.nn.GroupNorm(2, 8), torch.nn.ReLU(), torch.nn.Flatten()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(72, 6)).eval()
