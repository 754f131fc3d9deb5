"""The model whose run is stored beside this file."""

import torch

X = torch.tensor([[1.0, -2.0], [0.0, 4.0]])


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head = torch.nn.Linear(2, 2, bias=False), torch.nn.Linear(2, 1, bias=False)
        self.load_state_dict({"fc.weight": torch.eye(2) * 3, "head.weight": torch.ones(1, 2)})

    def forward(self, x):
        x.log()
        return self.head(self.fc(x))
