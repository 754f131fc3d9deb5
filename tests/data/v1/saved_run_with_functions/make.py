"""How run/ was made. It has the optional keys of tape.json: a Function, gradients and a random call."""

import torch

from optap_plugins.analysis import save_run

X = torch.tensor([[1.0, -2.0, 0.5], [0.0, 4.0, -1.0]])


class Square(torch.autograd.Function):
    """Its backward lacks the factor 2."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class Model(torch.nn.Module):
    def __init__(self, square):
        super().__init__()
        self.fc, self.square = torch.nn.Linear(3, 3, bias=False), square
        self.fc.load_state_dict({"weight": torch.tensor([[1.0, 2, 0], [0, 1, 3], [-1, 0, 2]])})

    def forward(self, x):
        return self.square(self.fc(x)) + 0 * torch.rand(3)


if __name__ == "__main__":
    save_run(Model(Square.apply), X, "run", loss=torch.sum)
