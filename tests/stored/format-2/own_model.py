"""A user's class, as it was when its model and search were stored."""

import torch

from amgcn import SFGCN


class Damped(SFGCN):
    def __init__(self, *sizes, damping=0.5, **options):
        super().__init__(*sizes, **options)
        self.MLP.insert(0, torch.nn.Dropout(damping))
