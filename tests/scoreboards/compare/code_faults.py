"""The kinds of fault that are an edit of a line. ``blame(...)`` marks the operators that count as exact."""

from editing import edit, is_layer, is_norm, matches
from faults import FAULTS, Fault, Planted

_CHILD_CALL = r"self\.(?P<child>\w+)\((?P<input>(?:[^(),]|\([^()]*\))+)\)"
_RESIDUAL = (
    r"(?P<stream>residual|hidden(?= \+ (?:attention|feed_forward))|hidden_states(?= \+ self\.dropout))"
    r" \+ (?P<branch>self\.\w+\(\w+\)|\w+)"
)
_RESIDUAL_LAST = r"(?P<branch>hidden_states|attn_output) \+ (?P<stream>residual|input_tensor)"
_SCORES = r"(torch\.matmul\(query, \w+\.transpose\([^()]*\)\)) \* scaling"
_MASKING = r"attn_weights \+ attention_mask"
_RMS = r"torch\.rsqrt\((.+) \+ (self\.(?:variance_epsilon|eps))\)"
_ANGLES = r"(position_ids\[\.\.\., None\]\.float\(\)) \* (self\.inv_freq\.to\([^()]*\))"


def _sites(patterns, child):
    def sites(model):
        return [
            (path, pattern, index)
            for path, module in model.named_modules()
            for pattern in patterns
            for index, (_, match) in enumerate(matches(module, pattern))
            if child is None or child(getattr(module, match["child"], None))
        ]

    return sites


def changed(name, patterns, *templates, child=None, original=None, **options):
    """Register a fault that replaces one match by one of the templates.

    For a dropped operator, `original` is a template that keeps the reference's code and marks it.
    """

    def plant(model, path, pattern, index, random):
        module, template = model.get_submodule(path), random.choice(templates)
        match = matches(module, pattern)[index][1]
        edit(module, pattern, template, index)

        def in_reference(reference):
            edit(reference.get_submodule(path), pattern, original, index)
            return lambda log: log.marked

        return Planted(f"{match[0]} -> {match.expand(template)}", in_reference=original and in_reference)

    FAULTS[name] = Fault(
        _sites([patterns] if isinstance(patterns, str) else patterns, child), plant, **options
    )


def dropped(name, patterns, template, original=r"blame(\g<0>)", **options):
    changed(name, patterns, template, original=original, **options)


def _skip_norm(model, path, pattern, index, random):
    module = model.get_submodule(path)
    child = matches(module, pattern)[index][1]["child"]
    edit(module, pattern, r"\g<input>", index)

    def in_reference(reference):
        return lambda log: log.inside(reference.get_submodule(path).get_submodule(child))

    return Planted(f"{child} is not called", in_reference=in_reference)


FAULTS["norm_skipped"] = Fault(_sites([_CHILD_CALL], is_norm), _skip_norm)

dropped("residual_dropped", [_RESIDUAL, _RESIDUAL_LAST], r"\g<branch>")
changed(
    "residual_scaled",
    [_RESIDUAL, _RESIDUAL_LAST],
    r"blame(0.8 * \g<stream>) + \g<branch>",
    r"blame(torch.add(\g<stream>, \g<branch>, alpha=0.7))",
)
changed(
    "extra_operator",
    _CHILD_CALL,
    r"blame(\g<0> * 1.1)",
    r"blame(\g<0> + 0.2)",
    r"blame(\g<0>.clamp(-0.5, 0.5))",
    r"blame(\g<0>.tanh())",
    child=is_layer,
)
changed(
    "stray_downcast",
    _CHILD_CALL,
    r"blame(\g<0>.bfloat16()).float()",
    r"blame(\g<0>.half()).float()",
    child=lambda module: is_layer(module) or is_norm(module),
    dtypes=("fp32",),
)

changed("rms_eps", _RMS, r"torch.rsqrt(blame(\1 + 1e-2))", r"torch.rsqrt(blame(\1 + 1e-3))")
changed("rms_eps_outside_root", _RMS, r"blame(1 / blame(blame(\1.sqrt()) + 0.05))")
changed("rms_wrong_axis", r"(\w+(?:\.to\([^()]*\))?\.pow\(2\))\.mean\(-1,(.*?)\)", r"blame(\1.mean(1,\2))")
dropped("rms_unit_offset_dropped", r"1\.0 \+ (self\.weight\.float\(\))", r"\1")

changed("attention_scale", _SCORES, r"blame(\1 * (scaling * 1.41))", r"blame(\1 * (scaling / 3))")
dropped("mask_dropped", _MASKING, "attn_weights", not_on=("vit",))
changed("mask_shifted", _MASKING, "attn_weights + blame(attention_mask.roll(1, -1))", not_on=("vit",))
changed(
    "softmax_wrong_axis", r"(nn\.functional\.softmax\(attn_weights), dim=-1(.*?\))", r"blame(\1, dim=-2\2)"
)
changed(
    "keys_and_values_repeated_in_wrong_order",
    r"repeat_kv\((key|value), (module\.num_key_value_groups)\)",
    r"blame(\1.repeat(1, \2, 1, 1))",
)
dropped("position_bias_dropped", r"attn_weights \+ position_bias", "attn_weights")
dropped("embedding_dropped", r"(\w*embed\w+) \+ (?:self\.)?(?:position|token_type)_embeddings", r"\1")

changed(
    "rope_positions",
    _ANGLES,
    r"blame(\1 / 2) * \2",
    r"blame(\1.flip(1)) * \2",
)
changed("rope_angles_in_bf16", _ANGLES, r"blame(blame(\1.bfloat16()) * blame(\2.bfloat16())).float()")
changed(
    "rope_interleaved", r"torch\.cat\(\(freqs, freqs\), dim=-1\)", "blame(freqs.repeat_interleave(2, -1))"
)
dropped("rope_sign_dropped", r"-x2", "x2")

changed(
    "router_top_k",
    r"torch\.topk\((\w+), self\.top_k, dim=-1\)",
    r"blame(torch.topk(\1, self.top_k - 1, dim=-1))",
    r"blame(torch.topk(\1, self.top_k + 1, dim=-1))",
    r"blame(torch.topk(\1, self.top_k, dim=-1, largest=False))",
)
changed(
    "router_sigmoid",
    r"torch\.nn\.functional\.softmax\(router_logits.*",
    "blame(router_logits.float().sigmoid())",
)
dropped(
    "router_not_normalised",
    r"(router_top_value) /= (.*)",
    "pass",
    original=r"blame(\1.div_(blame(\2)))",
    not_on=("qwen2_moe",),
)
dropped(
    "expert_weights_dropped",
    r"(current_hidden_states) \* top_k_weights\[.*\]",
    r"\1",
    original=r"blame(\1 * blame(top_k_weights[token_idx, top_k_pos, None]))",
)

changed("time_step_activation", r"F\.softplus\(dt\)", "blame(dt.exp())", "blame(F.softplus(dt, beta=2))")
changed("gate_activation", r"(?:F|nn\.functional)\.silu\((z|gate\.to\(.*?\))\)", r"blame(torch.sigmoid(\1))")
changed(
    "convolution_sees_the_future", r"(F\.conv1d\(.*\))\[:, :, :seq_len\]", r"blame(\1[:, :, 1:seq_len + 1])"
)
changed("state_decay", r"-torch\.exp\((time_decay|module\.A_log\.float\(\))\)", r"-blame(torch.exp2(\1))")
changed("recurrence_sign", r"(e1 \* num_state) \+ (e2 \* current_value)", r"blame(\1 - \2)")

changed("detach", _CHILD_CALL, r"blame(blame_makers(\g<0>).detach())", child=is_layer, gradients=True)
changed(
    "gradient_hook",
    _CHILD_CALL,
    *(
        rf"(lambda out: (out.requires_grad and out.register_hook(lambda grad: {change}), out)[1])"
        r"(blame_makers(\g<0>))"
        for change in ("grad * 0.5", "-grad", "grad.clamp(min=0)")
    ),
    child=lambda module: is_layer(module) or is_norm(module),
    gradients=True,
)
