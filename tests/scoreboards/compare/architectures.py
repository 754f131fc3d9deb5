"""The tiny transformers models that the scoreboard of `compare` uses as references, and their examples."""

import functools
from typing import NamedTuple

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

VOCABULARY, BATCH, TOKENS = 64, 2, 10


class Architecture(NamedTuple):
    """How to build one reference. `build` reads it."""

    model: str  # the name of a class in transformers
    config: dict
    inputs: str = "tokens"  # or "padded", "far positions", "two sequences", "image"
    attention: str = "eager"
    default_init: bool = False


_TEXT = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
_STACK = {"hidden_size": 32, "num_hidden_layers": 2}
_LAYERS = {**_STACK, "num_attention_heads": 4, "intermediate_size": 48}
_DECODER = {**_TEXT, **_LAYERS, "max_position_embeddings": 64}
_GROUPED = {**_DECODER, "num_key_value_heads": 2}
_STATE_SPACE = {**_TEXT, **_STACK, "state_size": 8, "time_step_min": 0.05, "time_step_max": 0.5}
_GPT2 = {**_TEXT, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32}

ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", {**_GROUPED, "num_hidden_layers": 3}),
    "mistral": Architecture(
        "MistralForCausalLM",
        {**_GROUPED, "hidden_size": 64, "sliding_window": 6},
        inputs="padded",
        default_init=True,
    ),
    "qwen2": Architecture(
        "Qwen2ForCausalLM", {**_GROUPED, "max_position_embeddings": 4096}, inputs="far positions"
    ),
    "qwen3": Architecture("Qwen3ForCausalLM", {**_GROUPED, "head_dim": 16}, attention="sdpa"),
    "gemma2": Architecture(
        "Gemma2ForCausalLM",
        # Attention has no soft cap, because sdpa would leave it out.
        {**_GROUPED, "head_dim": 8, "query_pre_attn_scalar": 8, "attn_logit_softcapping": None},
    ),
    "gpt2": Architecture("GPT2LMHeadModel", _GPT2),
    "gpt_neox": Architecture("GPTNeoXForCausalLM", {**_DECODER, "hidden_size": 64}, default_init=True),
    "opt": Architecture(
        "OPTForCausalLM",
        {**_TEXT, **_STACK, "num_attention_heads": 4, "ffn_dim": 48, "max_position_embeddings": 32},
        inputs="padded",
    ),
    "bert": Architecture("BertModel", _DECODER, inputs="padded"),
    "roberta": Architecture("RobertaModel", _DECODER, inputs="padded", attention="sdpa", default_init=True),
    "t5": Architecture(
        "T5ForConditionalGeneration",
        {**_TEXT, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4},
        inputs="two sequences",
    ),
    "vit": Architecture(
        "ViTForImageClassification",
        {**_LAYERS, "hidden_size": 48, "image_size": 24, "patch_size": 8, "num_labels": 16},
        inputs="image",
    ),
    "convnext": Architecture(
        "ConvNextModel",
        {"num_stages": 2, "hidden_sizes": [32, 48], "depths": [1, 1], "layer_scale_init_value": 0.7},
        inputs="image",
    ),
    "resnet": Architecture(
        "ResNetModel",
        {"embedding_size": 32, "hidden_sizes": [32, 48], "depths": [1, 1], "layer_type": "basic"},
        inputs="image",
    ),
    "mixtral": Architecture("MixtralForCausalLM", {**_GROUPED, "num_local_experts": 4}),
    "qwen2_moe": Architecture(
        "Qwen2MoeForCausalLM",
        {
            **_GROUPED,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 48,
        },
    ),
    "mamba": Architecture("MambaForCausalLM", _STATE_SPACE),
    "mamba2": Architecture(
        "Mamba2ForCausalLM", {**_STATE_SPACE, "num_heads": 4, "head_dim": 16, "n_groups": 2, "chunk_size": 4}
    ),
    # With `rescale_every`, RWKV changes its own weights in its first forward.
    "rwkv": Architecture("RwkvForCausalLM", {**_TEXT, **_STACK, "intermediate_size": 48, "rescale_every": 0}),
}


@functools.cache
def build(name):
    """The float32 reference in evaluation mode, and its example. Callers copy the model to change it."""
    architecture = ARCHITECTURES[name]
    transformers.logging.set_verbosity_error()
    model_class = getattr(transformers, architecture.model)
    config = model_class.config_class(
        **architecture.config, attn_implementation=architecture.attention, experts_implementation="eager"
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = model_class(config).eval()
        if not architecture.default_init:
            _spread_weights(model)
        example = _example(architecture.inputs)
    _mark_uncalled(model, example)
    return model, example


def _mark_uncalled(model, example):
    """Mamba holds modules that it never calls. A change of their code would be no fault and no rewrite."""
    called = set()
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: called.add(module)):
        model(**example)
    for module in set(model.modules()) - called:
        module.never_called = True


def cast(model, name, dtype):
    """Cast a model in place, as a user would.

    Rounded rotary frequencies ruin far positions, so that model keeps its buffers, as it does when
    `from_pretrained` is given a dtype.
    """
    if ARCHITECTURES[name].inputs != "far positions" or dtype == torch.float64:
        return model.to(dtype)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


@torch.no_grad()
def _spread_weights(model):
    """Make every branch as large as the residual stream, and move norms and biases off ones and zeros."""
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.ndim == 1:
                parameter += 0.15 * torch.randn_like(parameter)
            elif isinstance(module, nn.Embedding) or name in ("cls_token", "position_embeddings"):
                parameter.normal_(std=0.5)
            elif isinstance(module, Conv1D):
                parameter.normal_(std=len(parameter) ** -0.5)
            elif path.endswith("experts"):
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
            elif name == "weight":
                # T5 has no attention scale: its query weights are smaller instead.
                gain = 0.4 if path.endswith(".q") else 1.0
                parameter.normal_(std=gain * parameter[0].numel() ** -0.5)
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_(std=0.3)
            module.running_var.uniform_(0.5, 1.5)


def _example(inputs):
    if inputs == "image":
        return {"pixel_values": torch.randn(BATCH, 3, 24, 24)}
    example = {"input_ids": torch.randint(3, VOCABULARY, (BATCH, TOKENS))}
    if inputs in ("padded", "two sequences"):
        example["attention_mask"] = torch.ones(BATCH, TOKENS, dtype=torch.long)
        example["attention_mask"][-1, -3:] = 0
    if inputs == "two sequences":
        example["decoder_input_ids"] = torch.randint(3, VOCABULARY, (BATCH, 6))
    if inputs == "far positions":
        example["position_ids"] = torch.arange(3000, 3000 + TOKENS)[None]
    return example
