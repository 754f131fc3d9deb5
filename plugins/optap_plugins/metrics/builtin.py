"""KL and relative error, the metrics behind ``tune``'s `max_kl` and `max_error`."""

import math

import attrs
import torch


def _random_signs(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    # Four signs from each random number: bernoulli_ takes ten times as long.
    size, bound = (like.numel() + 3) // 4, 2**31
    words = torch.randint(-bound, bound, (size,), generator=generator, dtype=torch.int32, device=like.device)
    return words.view(torch.int8)[: like.numel()].bitwise_or_(1).sign_().float().view(like.shape)


@attrs.frozen
class Kl:
    """The mean over positions of KL(reference || output) in nats, for logits. It is ``tune``'s max_kl."""

    def of_rows(self, rows: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
        new, old = rows.log_softmax(-1), reference.log_softmax(-1)
        # A class that the reference rules out with -inf adds nothing.
        terms = (old - new).mul_(old.exp()).masked_fill_(old.isneginf(), 0)
        return terms.sum().clamp_min(0)

    def probe(self, rows: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        # This has the covariance of the gradient of a sampled label's log-probability, diag(p) - p p^T.
        # A label shows one class in a draw, and this shows all, so far fewer draws are wasted.
        chances = rows.float().softmax(-1)
        spread = _random_signs(rows, generator).mul_(chances.sqrt())
        return spread.addcmul_(chances, spread.sum(-1, keepdim=True), value=-1).mul_(math.sqrt(0.5))


@attrs.frozen
class RelativeError:
    """The L2 norm of the output's change, over that of the reference. It is ``tune``'s max_error."""

    def of_rows(self, rows: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
        return (rows - reference).masked_fill_(rows == reference, 0).square_().sum()

    def weight(self, reference: torch.Tensor) -> torch.Tensor:
        return reference.nan_to_num(0, 0, 0).square_().sum()

    def probe(self, rows: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        return _random_signs(rows, generator)

    def reported_value(self, raw_loss: float) -> float:
        return math.sqrt(raw_loss)
