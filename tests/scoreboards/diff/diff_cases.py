"""The pairs of runs that the scoreboard of ``optap diff`` has. The words are those of `train_gpt.py`,
or with ``model=`` those of `train_others.py`.

``ranks=N`` starts that many processes. ``{state}`` is a file that both runs of a pair see.
"""

import attrs


@attrs.frozen
class Case:
    """A reference and a candidate, and for a fault what `diff` must say."""

    candidate: str
    step: int | None = None
    phase: str | None = None
    """Two, with ``|`` between them, where the first is too slight to be seen in bfloat16."""
    place: str = "*"
    """A glob for the culprit."""
    says: str = ""
    reference: str = ""
    outcome: str = "differs"
    judged: int = 3
    """For a harmless pair, how many steps must be judged before rounding may grow too large."""
    precisions: tuple[str, ...] = ("", "bf16")


def other(both, candidate, *verdict, reference=""):
    """A case of `train_others.py`, whose runs both have the words `both`."""
    return Case(f"model={both} {candidate}", *verdict, reference=f"model={both} {reference}")


def scaled(both, reference, candidate, *verdict, **options):
    """A case under float16 autocast with a GradScaler, whose runs both have the words `both`."""
    reference, candidate = (f"scaler {both} {words}" for words in (reference, candidate))
    return Case(candidate, *verdict, reference=reference, precisions=("fp16",), **options)


# Gradients overflow at a scale of 2**21. These scales are above that for one step: the first, or each third.
FIRST_SKIPPED = "scale_bits=26 backoff_bits=12"
SOME_SKIPPED = "growth_interval=2 growth_bits=16 backoff_bits=16"

HARMLESS = {
    "the same run": Case(""),
    "DDP on 2 ranks": Case("ranks=2 ddp"),
    "DDP on 4 ranks": Case("ranks=4 ddp"),
    "DDP on 2 ranks against 4": Case("ranks=4 ddp", reference="ranks=2 ddp"),
    "DDP with accumulation": Case("ranks=2 ddp accumulate=2"),
    "an all-reduce by hand": Case("ranks=2 by_hand"),
    "FSDP2 on 2 ranks": Case("ranks=2 fsdp"),
    "FSDP2 on 4 ranks, with accumulation": Case("ranks=4 fsdp accumulate=2"),
    "FSDP2 with clipping": Case("ranks=2 fsdp clip=0.1", reference="clip=0.1"),
    "tensor parallel": Case("ranks=2 tp=2"),
    "tensor parallel under FSDP2": Case("ranks=4 tp=2 fsdp"),
    "an embedding sharded by hand": Case("ranks=2 sharded_embedding untied", reference="untied"),
    "accumulation": Case("accumulate=2"),
    "uneven micro-batches": Case("accumulate=3"),
    "padding that differs with the split": Case("accumulate=4 trimmed"),
    "gradients divided in place of the loss": Case("accumulate=2 undivided divided_later"),
    "the same with clipping": Case("accumulate=2 undivided divided_later clip=0.1", reference="clip=0.1"),
    "DDP that exchanges float16": Case("ranks=2 ddp compressed"),
    "rows in another order": Case("shuffled accumulate=2"),
    "checkpointing": Case("checkpoint"),
    "reentrant checkpointing": Case("checkpoint=reentrant"),
    "checkpointing with dropout": Case("checkpoint dropout=0.1", reference="dropout=0.1"),
    "bfloat16 against float32": Case("bf16 accumulate=2", reference="float32"),
    "fused AdamW": Case("fused"),
    "sdpa against eager": Case("eager"),
    "a right autograd.Function": Case("function"),
    "other names and an extra operator": Case("wrapped"),
    "a loss scaler": Case("scaler"),
    "a loss scaler with fused AdamW": Case("scaler fused accumulate=2"),
    "evaluation between steps": Case("evaluate"),
    "evaluation with gradients on": Case("evaluate=with_gradients"),
    "SGD and ReLU, accumulated": Case("sgd relu accumulate=4", reference="sgd relu"),
    "a right resume": Case("resume"),
    "a right resume in a new process": Case("load={state}", reference="save={state}"),
    "an MLP over 70 steps": other("mlp steps=70 sgd", "accumulate=4"),
    "an MLP with bfloat16 weights": other("mlp narrow_weights", "accumulate=2"),
    "a convnet with channels last": other("convnet sgd", "channels_last"),
    "a convnet in bfloat16 against float32": attrs.evolve(
        other("convnet", "bf16", reference="float32"), judged=1
    ),
    "a convnet with group norms, on 2 ranks": other("convnet group_norm", "ranks=2"),
    "experts, accumulated": other("experts", "accumulate=2"),
    "experts in bfloat16 against float32": other("experts", "bf16", reference="float32"),
    "a recurrent cell": other("recurrent", "accumulate=2"),
    "torch's encoder": other("encoder", "accumulate=2"),
    "LoRA": other("lora", "accumulate=2"),
    "a teacher that is a moving average": other("mlp teacher=0.1", "accumulate=2"),
    "a penalty on the weights": other("mlp penalty=0.01", "accumulate=2"),
    "Muon beside AdamW": other("mlp muon", "accumulate=2"),
    "a long run": Case("steps=40 accumulate=2", reference="steps=40"),
    "float16 against float32": Case("scaler scale_bits=16", reference="float32", precisions=("fp16",)),
    "other loss scales, and the same skips": scaled(
        SOME_SKIPPED, "scale_bits=14", "scale_bits=11 accumulate=2"
    ),
    "a first step skipped by a fused optimizer on 2 ranks": scaled(
        "clip=0.1", FIRST_SKIPPED, "scale_bits=30 backoff_bits=20 fused ranks=2 ddp"
    ),
    "a first step skipped under FSDP2": scaled(FIRST_SKIPPED, "", "ranks=2 fsdp"),
    "a resume in a new process after a skip": scaled(
        f"{SOME_SKIPPED} scale_bits=14", "save={state}", "load={state}"
    ),
}

FAULTS = {
    "another initialisation": Case("other_init", 0, "weights", "blocks.1.up.weight"),
    "a rank initialised differently": Case(
        "ranks=2 by_hand rank_init", 0, "weights", "blocks.0.v.bias", "ranks"
    ),
    "a weight lost on resuming": Case("resume lost_weight", 3, "weights", "blocks.1.norm2.*", "outside"),
    "a skipped batch": Case("skips_batch=2 accumulate=2", 2, "data", says="from step 2"),
    "a batch skipped after the full steps": Case("steps=22 skips_batch=20", 20, "data", reference="steps=40"),
    "every rank reads the same shard": Case("ranks=2 ddp same_shard", 0, "data"),
    "labels that are not shifted": Case("labels_unshifted", 0, "data", "*cross_entropy"),
    "a resume without data state": Case("resume no_data_state", 3, "data"),
    "the same in a new process": Case("load={state} no_data_state", 3, "data", reference="save={state}"),
    "another eps in a norm": Case(
        "norm_eps accumulate=2", 0, "forward", "blocks.0.norm1/layer_norm/0", "1e-06"
    ),
    "attention that is not causal": Case("not_causal ranks=2 fsdp", 0, "forward", "blocks.1/scaled_dot*"),
    "another attention scale": Case("attention_scale", 0, "forward", "blocks.1/scaled_dot*", "scale"),
    "another activation": Case("other_activation ranks=2 tp=2", 0, "forward", "blocks.1/relu/0", "silu"),
    "a norm's eps under other padding": Case(
        "norm_eps attention_scale accumulate=4 trimmed", 0, "forward", "blocks.0.norm1/*"
    ),
    "another activation under other padding": Case(
        "other_activation accumulate=4 trimmed", 0, "forward", "blocks.1/relu/0", "silu"
    ),
    "wrong positions": Case("half_positions", 0, "forward", "/*div*"),
    "dropout in one run": Case("dropout=0.1", 0, "forward", "blocks.0.drop/dropout/0", "0.1"),
    "a wrong mask in a sharded embedding": Case(
        "ranks=2 sharded_embedding untied wrong_mask", 0, "forward", "tokens/*", reference="untied"
    ),
    "an operator wrong on one rank": Case(
        "ranks=4 ddp rank_scale", 0, "forward", "blocks.1/mul/0", "rank 2 alone", "ranks=4 ddp no_rank_scale"
    ),
    "a loss not divided": Case("accumulate=2 undivided", 0, "forward", "/div/*", "2.00 times"),
    "a loss not divided, behind clipping": Case(
        "accumulate=2 undivided clip=0.1", 0, "forward", "/div/*", "2.00 times", "clip=0.1"
    ),
    "a mean for a sum": Case(
        "accumulate=2 mean_of_means", 0, "forward|backward", "/cross_entropy/0", "unequally", "accumulate=2"
    ),
    "tokens weighted unequally": Case(
        "accumulate=2 mean_of_means", 0, "forward|backward", "/cross_entropy/0", "unequally", "mean_of_means"
    ),
    "tokens weighted unequally by DDP": Case(
        "ranks=2 ddp mean_of_means", 0, "forward|backward", "/cross_entropy/0", "unequally", "mean_of_means"
    ),
    "label smoothing": Case("smoothing=0.2", 0, "forward|backward", "/cross_entropy/0"),
    "a wrong backward": Case("function wrong_backward", 0, "backward", "blocks.1/silu/0", "FusedSiLU"),
    "a detach": Case("detach accumulate=2", 0, "backward", "blocks.1/detach/0"),
    "a skipped all-reduce": Case("ranks=2 ddp never_synced", 0, "gradients", says="all-reduce"),
    "an all-reduce that skips norms": Case(
        "ranks=2 by_hand skips_norms", 0, "gradients", "blocks.0.norm2.weight"
    ),
    "gradients summed over ranks": Case("ranks=2 by_hand summed", 0, "gradients", says="2.00 times"),
    "gradients summed over ranks, behind clipping": Case(
        "ranks=2 by_hand summed clip=0.1", 0, "gradients", says="2.00 times", reference="clip=0.1"
    ),
    "a gradient wrong on one rank": Case(
        "ranks=4 ddp rank_gradient", 0, "gradients", "blocks.1.v.weight", "rank 2 alone"
    ),
    "clipping by a shard's norm": Case(
        "ranks=2 fsdp clip_by_shard", 0, "gradients", says="clip", reference="clip=0.1"
    ),
    "clip_grad_norm_ on shards": Case(
        "ranks=2 fsdp clip_shards", 0, "gradients", says="its own gradients", reference="clip=0.1"
    ),
    "clipping before unscaling": Case(
        "scaler clip=0.1 clips_scaled", 0, "gradients", says="times", reference="clip=0.1"
    ),
    "a tied weight come untied": Case("untied ranks=2 fsdp", 0, "gradients", "*.weight", "tied"),
    "gradients not zeroed": Case("stale accumulate=2", 1, "gradients", says="zeroed"),
    "a frozen weight": Case("frozen", 0, "gradients", "blocks.0.down.weight", "frozen"),
    "a weight left out of the optimizer": Case("left_out", 0, "update", "norm.weight", "no optimizer"),
    "a schedule off by one": Case("schedule_first ranks=2 ddp", 0, "update", says="lr is"),
    "weight decay on norms": Case("decay_norms accumulate=2", 0, "update", "*norm*.weight", "weight_decay"),
    "another eps in Adam": Case("eps=1e-6 ranks=2 fsdp", 0, "update", says="eps"),
    "another beta": Case("beta2=0.95", 1, "update", says="betas"),
    "Adam for AdamW": Case("coupled_decay", 0, "update", says="decoupled"),
    "a resume without optimizer state": Case(
        "resume no_optimizer_state accumulate=2", 3, "update", says="no state"
    ),
    "without optimizer state in a new process": Case(
        "load={state} no_optimizer_state", 3, "update", says="no state", reference="save={state}"
    ),
    "batch norm over half the batch": other(
        "convnet", "accumulate=2", 0, "forward", "2.norms.0/batch_norm/0"
    ),
    "labels of other rows": other("recurrent", "flipped_labels", 0, "data", "*cross_entropy", "order"),
    "another LoRA scale": other("lora", "alpha=4 accumulate=2", 0, "backward", "*/mul/0"),
    "another moving average": other(
        "mlp", "teacher=0.5", 1, "weights", "*", "outside", reference="teacher=0.1"
    ),
    "a penalty in one run": other("mlp", "penalty=0.01", 0, "forward", "/add/*"),
    "clipping by value in one run": other(
        "encoder", "clip_values accumulate=2", 0, "gradients", "*", "clipped"
    ),
    "the second optimizer's rate": other("mlp muon", "lr=0.002 accumulate=2", 0, "update", "1.bias", "lr is"),
    "a resume without the schedule's state": Case("resume no_schedule_state", 4, "update", says="lr is"),
    "clipping before unscaling, after a skip": scaled(
        f"{FIRST_SKIPPED} clip=0.1", "", "clips_scaled", 1, "gradients", "*", "before unscale_"
    ),
    "another initialisation, and a skip": scaled(
        FIRST_SKIPPED, "", "other_init", 0, "weights", "blocks.1.up.weight", "seed"
    ),
    "another eps in a norm, after a skip": scaled(
        FIRST_SKIPPED, "", "norm_eps scale_bits=24", 1, "forward", "blocks.0.norm1/layer_norm/0", "1e-06"
    ),
    "a schedule that waits for a skip in one run": scaled(
        FIRST_SKIPPED, "", "schedule_waits", 1, "update", "*", "lr is"
    ),
}

UNKNOWN = {
    "other dropout masks": Case(
        "dropout=0.1 draws=1", 0, "forward", "blocks.0.drop/dropout/0", "--draws", "dropout=0.1", "unknown"
    ),
    "dropout with another split": Case(
        "dropout=0.1 accumulate=2", 0, "forward", "blocks.0.drop/dropout/0", "masks", "dropout=0.1", "unknown"
    ),
    "a skip in one run": scaled(
        "schedule_waits", "", FIRST_SKIPPED, 0, "update", "", "skips", outcome="unknown"
    ),
    "a skip in one run, after the full steps": scaled(
        f"{SOME_SKIPPED} steps=21 scale_bits=14 fused",
        "growth_interval=99",
        "growth_interval=18",
        *(18, "update", "", "skips"),
        outcome="unknown",
    ),
}

# The part that the tests run, each in one precision.
QUICK = {
    "DDP with accumulation": "bf16",
    "tensor parallel": "",
    "a tied weight come untied": "bf16",
    "a skipped all-reduce": "",
    "another eps in a norm": "bf16",
    "a loss not divided": "bf16",
    "a wrong backward": "",
    "a resume without optimizer state": "bf16",
    "another eps in a norm, after a skip": "fp16",
}
