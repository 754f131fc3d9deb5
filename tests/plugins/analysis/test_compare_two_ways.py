"""One model, called in two ways that split or pad the data differently."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import optap
from optap_plugins.analysis import compare

LENGTHS = (6, 3, 4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x, mask, cache, fault):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        if cache is not None:
            if old := cache.get(self):
                old = [it.detach() for it in old] if fault == "detached" else old
                k = torch.cat([k, old[0]] if fault == "order" else [old[0], k], 1)
                v = torch.cat([old[1], v], 1)
            cache[self] = k, v
        is_causal = mask is None and (q.shape[1] > 1 or fault == "causal")
        return x + self.out(F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(32, 16), nn.ModuleList([Block(), Block()])
        self.drop, self.head = nn.Dropout(0.5), nn.Linear(16, 32)
        self.decodes = self.fault = None

    def forward(self, tokens, mask=None, cache=None):
        parts, results = tokens.split([4, 1, 1], 1) if self.decodes else [tokens], []
        cache = {} if self.decodes else cache
        for part in parts:
            x = self.embed(part)
            for block in self.blocks:
                x = block(x, mask, cache, self.fault)
            results.append(self.head(self.drop(x)))
        return torch.cat(results, 1)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Decoder().eval()


@pytest.fixture
def tokens():
    return torch.randint(1, 32, (3, 6), generator=torch.Generator().manual_seed(0))


def ways(model, example, plain, other, **options):
    return compare(model, model, example, run_reference=plain, run_candidate=other, progress=False, **options)


def stepwise(model, tokens):
    cache = {}
    return torch.cat([model(part, cache=cache) for part in tokens.split([4, 1, 1], 1)], 1)


def faulty(model, fault):
    other = copy.deepcopy(model)
    other.fault = fault
    return other


def by_rows(result):
    return any("matched by their values" in note for note in result.notes)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("inside", [False, True], ids=["run function", "own forward"])
@pytest.mark.parametrize(
    ("fault", "culprit"),
    [(None, None), ("causal", "blocks.0/scaled_dot_product_attention/0"), ("order", "blocks.0/cat/0")],
)
def test_a_cache_is_ok_or_blamed_where_it_goes_wrong(model, tokens, fault, culprit, inside, dtype):
    other = faulty(model.to(dtype), fault)
    other.decodes = inside
    result = compare(model, other, tokens, run_candidate=None if inside else stepwise, progress=False)
    assert by_rows(result)
    assert (result.culprit, result.ok) == (culprit, fault is None), str(result)
    if fault:
        assert result.confirmed, str(result)
        assert result.shares[0][0] == culprit
    if fault == "causal":
        assert (result.suspects[0].visit, result.suspects[0].forward) == ((1, 0) if inside else (0, 1))


def test_a_cache_in_another_dtype_is_held_to_that_dtype(model, tokens):
    for fault, culprit in ((None, None), ("causal", "blocks.0/scaled_dot_product_attention/0")):
        result = compare(model, faulty(model, fault).bfloat16(), tokens, run_candidate=stepwise)
        assert (result.culprit, result.ok) == (culprit, fault is None), str(result)
    result = compare(model, model, tokens, run_candidate=stepwise, autocast=torch.bfloat16)
    assert result.outcome == "rounding"
    assert sum(share for _, share in result.shares) == pytest.approx(1)


def test_a_wrong_weight_is_named_under_a_cache_and_a_prefix(model, tokens):
    other = nn.ModuleDict({"inner": copy.deepcopy(model)})
    other.inner.blocks[1].out.weight.data[3] *= -4
    result = compare(model, other, tokens, run_candidate=lambda it, x: stepwise(it.inner, x))
    assert (result.culprit, result.confirmed) == ("inner.blocks.1.out/linear/0", True), str(result)


def alone(model, tokens):
    return torch.stack(
        [model(row[None, :length])[0, -1] for row, length in zip(tokens, LENGTHS, strict=True)]
    )


def padded(model, tokens, side="left", masked=True, last=False):
    rows = [row[:length] for row, length in zip(tokens, LENGTHS, strict=True)]
    batch = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    mask = ((batch > 0)[:, None] & torch.ones(6, 6, dtype=torch.bool).tril()) | torch.eye(6, dtype=torch.bool)
    logits = model(batch, mask if masked else None)
    return logits[:, -1] if last or side == "left" else logits[range(3), torch.tensor(LENGTHS) - 1]


@pytest.mark.parametrize("plain", [alone, partial(padded, side="right")], ids=["alone", "right"])
def test_padding_that_leaks_is_blamed_on_the_attention_and_not_on_its_own_rows(model, tokens, plain):
    healthy = ways(model, tokens, plain, padded)
    assert healthy.ok and by_rows(healthy), str(healthy)
    for sides in ((plain, partial(padded, masked=False)), (partial(padded, masked=False), plain)):
        assert ways(model, tokens, *sides).culprit == "blocks.0/scaled_dot_product_attention/0"


def test_taking_the_last_position_after_right_padding_is_blamed_on_the_run_function(model, tokens):
    assert ways(model, tokens, alone, partial(padded, side="right")).ok
    result = ways(model, tokens, alone, partial(padded, side="right", last=True))
    assert str(result.culprit).startswith("<run>/getitem/"), str(result)
    assert result.suspects[0].source.startswith(__file__)


def one_by_one(model, x):
    return torch.cat([model(row[None]) for row in x])


def test_an_operator_that_mixes_the_samples_of_a_batch_is_found():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.Tanh()), torch.randn(5, 4, 9)
    result = ways(model, x, one_by_one, None)
    assert (result.culprit, result.confirmed) == ("1/batch_norm/0", True)
    assert ways(model.eval(), x, one_by_one, None).ok


class Nudged(nn.Module):
    def forward(self, x):
        return x * (1 + 2**-23 * (len(x) == 1))


def test_strict_names_the_first_operator_that_is_not_bitwise_invariant():
    x = torch.randn(5, 16, generator=torch.Generator().manual_seed(0))
    model = nn.Sequential(nn.ReLU(), Nudged(), nn.Hardtanh(-9, 9))
    assert ways(model, x, None, one_by_one).outcome == "rounding"
    result = ways(model, x, None, one_by_one, strict=True)
    assert (result.culprit, result.suspects[0].reason) == ("1/mul/0", "bits")
    del model[1]
    assert ways(model, x, None, one_by_one, strict=True).outcome == "equal"


def trained(model, tokens, parts=1, scale=True, clear=False):
    total = 0.0
    for part in tokens.chunk(parts):
        if clear:
            model.zero_grad()
        loss = F.cross_entropy(model(part).flatten(0, 1), part.flatten())
        (loss / parts if scale else loss).backward()
        total += loss.item() / parts
    return total


def test_accumulation_without_its_scale_has_the_right_loss_and_is_not_ok(model, tokens):
    assert ways(model, tokens, trained, partial(trained, parts=3), gradients=True).ok
    result = ways(model, tokens, trained, partial(trained, parts=3, scale=False), gradients=True)
    assert (result.culprit, result.confirmed) == ("<run>/cross_entropy/0", True), str(result)
    assert "3 times as much" in result.suspects[0].detail
    assert all(it.grad is None for it in model.parameters())


def test_gradients_that_are_cleared_between_the_parts_differ_without_a_culprit(model, tokens):
    result = ways(model, tokens, trained, partial(trained, parts=3, clear=True), gradients=True)
    assert (result.outcome, result.culprit) == ("differs", None), str(result)
    assert "clear the gradients" in str(result)


def test_a_detached_cache_has_the_right_results_and_wrong_gradients(model, tokens):
    assert ways(model, tokens, None, stepwise, gradients=True).ok
    other = faulty(model, "detached")
    assert compare(model, other, tokens, run_candidate=stepwise).ok
    result = compare(model, other, tokens, run_candidate=stepwise, gradients=True)
    assert str(result.culprit).startswith("blocks.1/detach/"), str(result)
    assert result.suspects[0].phase == "backward"


def test_results_of_other_shapes_and_dropout_give_no_verdict(model, tokens):
    result = ways(model, tokens, None, lambda model, it: stepwise(model, it)[:, -1])
    assert result.outcome == "unknown"
    assert "[3, 32] in the candidate and [3, 6, 32]" in result.unknown
    assert "random numbers" in ways(model.train(), tokens, None, stepwise).unknown


def test_a_fault_that_tapping_hides_is_no_all_clear(model, tokens):
    def run(model, tokens):
        return stepwise(model, tokens) * (1.0 if optap.taps(model) else 1.5)

    result = ways(model, tokens, None, run)
    assert (result.outcome, result.culprit) == ("differs", None)


def test_an_excluded_difference_shows_the_next_and_never_clears_it(model, tokens):
    other = copy.deepcopy(model)
    other.blocks[0].out.bias.data[0] += 1
    result = compare(model, other, tokens, run_candidate=stepwise, exclude="blocks.0.out/*")
    assert result.ok and result.passed_over
    other.head.bias.data[0] += 1
    result = compare(model, other, tokens, run_candidate=stepwise, exclude="blocks.0.out/*")
    assert (result.culprit, result.confirmed) == ("head/linear/0", True)
    both = compare(model, other, tokens, run_candidate=stepwise)
    assert [row.address for row in both.suspects] == ["blocks.0.out/linear/0", "head/linear/0"]


class Routed(nn.Module):
    """Its first two experts tie, and one rounding in a batch of one decides for the other."""

    def __init__(self):
        super().__init__()
        self.first, self.experts, self.nudge = nn.Linear(16, 16), nn.Parameter(torch.randn(8, 16)), 1e-6

    def forward(self, x):
        x = self.first(x)
        lead = self.nudge if len(x) == 1 else -1e-6
        scores = F.pad(x[:, :6].tanh(), (2, 0), value=2.0) + torch.eye(8)[0] * lead
        return x * self.experts[scores.argmax(-1)]


def test_a_choice_that_rounding_flips_is_no_fault_and_one_that_a_fault_flips_is():
    torch.manual_seed(0)
    model, x = Routed(), torch.randn(5, 16)
    result = ways(model, x, None, one_by_one)
    assert result.outputs["output"].rel_l2 > 0.5
    assert result.ok and "flip" in str(result), str(result)
    model.nudge = 0.5
    assert not ways(model, x, None, one_by_one).ok


def test_a_part_that_works_in_chunks_is_left_to_the_pairing_of_calls(model, tokens):
    other = copy.deepcopy(model)
    head = other.head.forward
    other.head.forward = lambda x: torch.cat([head(it) for it in x.chunk(2, 1)], 1)
    result = compare(model, other, tokens)
    assert result.ok and not by_rows(result)
