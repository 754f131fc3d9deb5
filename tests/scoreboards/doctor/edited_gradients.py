"""Scripts that clip or test their gradients themselves. Each way has a faulty script and a healthy twin."""

import textwrap

from training_scripts import Case, script

# The square root has a huge gradient near zero and an infinite one at zero, and its result stays small.
MODEL = """
class Distance(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.offset = mlp(), nn.Parameter(torch.ones(()))

    def forward(self, x, floor):
        return self.layers(x) + (self.offset - self.offset.detach() + floor).sqrt() * torch.eye(4)[0]

model = Distance()
weights = list(model.parameters())
"""

CLIPS = {
    "clip_grad_value_": "nn.utils.clip_grad_value_(weights, 0.1)",
    "a clamp of grad.data": "for one in weights:\n    one.grad.data.clamp_(-0.1, 0.1)",
    "a factor from their norm": """
        norm = torch.stack([one.grad.norm() for one in weights]).norm()
        for one in weights:
            one.grad.mul_((0.5 / norm).clamp(max=1))
    """,
    "a divisor from their squares": """
        norm = sum((one.grad**2).sum() for one in weights).sqrt()
        for one in weights if norm > 2 else ():
            one.grad[...] /= norm / 2
    """,
    "value, once nan_to_num has replaced them": """
        for one, cleaned in [(one, one.grad.nan_to_num()) for one in weights]:
            one.grad = cleaned
        nn.utils.clip_grad_value_(weights, 0.1)
    """,
    "value, after a call for a metric": """
        with torch.no_grad():
            accuracy = (model(x, torch.tensor(0.25)).argmax(1) == y).float().mean()
        nn.utils.clip_grad_value_(weights, 0.1)
    """,
}
DISCARDS = {
    "a test of the clipped norm": "if not nn.utils.clip_grad_norm_(weights, 1).isfinite():\n    continue",
    "a test of each": "if not all(torch.isfinite(one.grad).all() for one in weights):\n    continue",
    "a test of their norm": "if not sum(one.grad.norm() for one in weights).isfinite():\n    continue",
    "nan_to_num_": "for one in weights:\n    one.grad.nan_to_num_(0, 0, 0)",
}


def _script(edit, floor=0.25, at=25):
    loss = f"loss = F.cross_entropy(model(x, torch.tensor({floor} if step == {at} else 0.25)), y)"
    return script(MODEL, loss=loss, update=_update("loss.backward()", edit))


def _update(backward, edit, step="optimizer.step()"):
    return "\n".join(["optimizer.zero_grad()", backward, textwrap.dedent(edit).strip(), step])


_SPIKE = {"step": 25, "says": "gradient norm before clipping", "line": "sqrt"}
EDITED = {}
for name, edit in CLIPS.items():
    EDITED[f"a spike that is clipped by {name}"] = Case(_script(edit, 1e-12), "spike", **_SPIKE)
    EDITED[f"gradients that are clipped by {name}"] = Case(_script(edit))
for name, edit in DISCARDS.items():
    EDITED[f"a gradient that is discarded by {name}"] = Case(_script(edit, 0.0), "inf", line="sqrt")
    EDITED[f"gradients that pass {name}"] = Case(_script(edit))
EDITED["a gradient that is discarded on the last step"] = Case(
    _script(DISCARDS["a test of the clipped norm"], 0.0, at=29), "inf", line="sqrt"
)
_SCALED_BY_HAND = _update(
    "(loss * scale).backward()",
    """
    if not all(one.grad.isfinite().all() for one in model.parameters()):
        scale /= 2
        continue
    for one in model.parameters():
        one.grad /= scale
    """,
)
EDITED["float16 gradients that are discarded to find a loss scale by hand"] = Case(
    script(
        "model, scale = mlp(), 2.0**24",
        loss="with torch.autocast('cpu', torch.float16):\n    loss = F.cross_entropy(model(x), y)",
        update=_SCALED_BY_HAND,
    )
)
EDITED["float16 gradients that are discarded, with autocast inside the model"] = Case(
    script(
        """
        class Half(nn.Sequential):
            def forward(self, x):
                with torch.autocast("cpu", torch.float16):
                    return super().forward(x).float()

        model, scale = Half(*mlp()), 2.0**24
        """,
        update=_SCALED_BY_HAND,
    )
)
EDITED["gradients that are divided by a count which jumps"] = Case(
    script(
        data="x, y = batch()\ncount = 100 if step == 25 else 1",
        update=_update(
            "loss.backward(torch.tensor(1.0 * count))",
            "for one in model.parameters():\n    one.grad /= count",
        ),
    )
)
