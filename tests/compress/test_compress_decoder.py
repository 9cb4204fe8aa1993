"""Running a model one layer at a time gives the model's own logits, or is refused."""

import pytest
import torch
from tiny_models import create_model
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from lightloom.compress import RunError, select_matmul_dtype
from lightloom.compress._model.attention import compute_blocked_attention
from lightloom.compress._model.decoder import Decoder

ARCHITECTURES = {
    "llama": ("llama", {}),
    "logit-scale": ("granite", {"logits_scaling": 4.0}),
    "logit-scale-near-one": ("granite", {"logits_scaling": 1.01}),
    "saturated-soft-cap": ("gemma2", {}),
    "mild-soft-cap": ("gemma2", {"final_logit_softcapping": 30.0}),
    "token-arguments": ("gemma4_text", {"num_kv_shared_layers": 0}),
    "shared-kv": ("gemma4_text", {"hidden_size_per_layer_input": 0}),
    "layer-norm": ("stablelm", {}),
    "gemma4": ("gemma4_text", {"final_logit_softcapping": 2.0}),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_alternating_batches_give_the_models_logits(name):
    model_type, changes = ARCHITECTURES[name]
    model = create_model(model_type, **changes)
    batches = torch.randint(64, (2, 3, 20))
    expected = [model(batch).logits for batch in batches]
    decoder = Decoder(model, torch.float32)
    states = [decoder.embed_tokens(batch) for batch in batches]
    for layer in range(4):
        states = [decoder.run_layers(state, layer, layer + 1) for state in states]
    actual = [decoder.head.compute_logits(decoder.compute_features(state, 4)) for state in states]
    assert_close(actual, expected, atol=1e-4, rtol=0)
    assert decoder.has_token_arguments == (name in ("token-arguments", "gemma4"))
    assert decoder.shares_kv == (model_type == "gemma4_text")


@pytest.mark.parametrize(
    "name", ["llama", "layer-norm", "logit-scale", "saturated-soft-cap", "gemma4"]
)
@torch.no_grad()
def test_bfloat16_rounding_is_not_refused(name):
    model_type, changes = ARCHITECTURES[name]
    model = create_model(model_type, **changes).bfloat16()
    tokens = torch.randint(64, (3, 20))
    expected = model(tokens).logits.float()
    decoder = Decoder(model, torch.bfloat16)
    actual = decoder.head.compute_logits(decoder.compute_features(decoder.embed_tokens(tokens)))
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_gradients_flow_through_shared_keys_and_values():
    model = create_model("gemma4_text")
    decoder = Decoder(model, torch.float32)
    weight = model.model.layers[1].self_attn.k_proj.weight.requires_grad_()
    tokens = torch.randint(64, (2, 20))
    expected = torch.autograd.grad(model(tokens, labels=tokens).loss, weight)
    features = decoder.compute_features(decoder.run_layers(decoder.embed_tokens(tokens), 0, 1), 1)
    loss = decoder.head.sum_cross_entropy(features, tokens, 1) / tokens[:, 1:].numel()
    assert_close(torch.autograd.grad(loss, weight), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("raises_key_error", "cause"), [(False, "different logits"), (True, "KeyError: 'keys'")]
)
def test_unknown_state_between_layers_is_refused(raises_key_error, cause):
    """With one batch, the first model would be replayed correctly."""
    model = create_model()
    shared = {}
    first, _, third, _ = model.model.layers

    def read_state(module, inputs, output):
        return output + 0.05 * (shared.pop("keys") if raises_key_error else shared["keys"])

    first.mlp.register_forward_hook(lambda module, inputs, output: shared.update(keys=output))
    third.mlp.register_forward_hook(read_state)
    with pytest.raises(RunError, match=f"llama models are not supported: .*{cause}"):
        Decoder(model, torch.float32)


def test_unknown_logit_transform_is_refused_even_if_small_logits_hide_it():
    model = create_model()
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.clamp(-30, 30))
    with pytest.raises(RunError, match="transform their logits"):
        Decoder(model, torch.float32)


def test_blocked_attention_is_causal_attention():
    inputs = [
        torch.randn(2, head_count, 150, 8, dtype=torch.float64, requires_grad=True)
        for head_count in (6, 2, 2)
    ]
    expected = scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True, scale=0.3)
    expected = expected.transpose(1, 2)
    actual = compute_blocked_attention(*inputs, 0.3)
    direction = torch.randn_like(expected)
    assert_close(actual, expected)
    assert_close(
        torch.autograd.grad(actual, inputs, direction),
        torch.autograd.grad(expected, inputs, direction),
    )


@pytest.mark.parametrize(("is_native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_bfloat16_is_selected_only_where_it_is_native(monkeypatch, is_native, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": is_native})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert select_matmul_dtype("auto", torch.device("cpu")) == dtype
