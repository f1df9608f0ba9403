import torch
from torch import nn

from fedmaf_flwr.model.fusion import Fusion, MetadataToImage


def build_torch_attention(query, key, value, out):
    """Return torch's MultiheadAttention with the weights of these linear layers."""
    attention = nn.MultiheadAttention(256, 8, batch_first=True)
    layers = (query, key, value, out)
    biases = [torch.zeros(256) if layer.bias is None else layer.bias for layer in layers]
    attention.load_state_dict(
        {
            "in_proj_weight": torch.cat([query.weight, key.weight, value.weight]),
            "in_proj_bias": torch.cat(biases[:3]),
            "out_proj.weight": out.weight,
            "out_proj.bias": biases[3],
        }
    )
    return attention


def test_pass_1_matches_multihead_attention_with_one_query():
    torch.manual_seed(0)
    module, embedding, tokens = MetadataToImage(), torch.randn(3, 256), 3 * torch.randn(3, 9, 256)
    reference = build_torch_attention(module.query, module.key, module.value, module.out)
    expected_output, expected_attention = reference(embedding[:, None], tokens, tokens)
    output, attention = module(embedding, tokens)
    torch.testing.assert_close(output, expected_output[:, 0])
    torch.testing.assert_close(attention, expected_attention[:, 0])


def test_pass_2_matches_attention_to_one_key_gated_by_metadata():
    torch.manual_seed(0)
    fusion, embedding, tokens = Fusion(), torch.randn(2, 256), torch.randn(2, 9, 256)
    reference = build_torch_attention(nn.Linear(256, 256), nn.Linear(256, 256), *fusion.second_pass)
    attended, _ = reference(tokens, embedding[:, None], embedding[:, None])
    _, conditioned_tokens, _ = fusion(tokens, embedding, torch.tensor([True, False]))
    torch.testing.assert_close(conditioned_tokens[0], tokens[0] + attended[0])
    assert torch.equal(conditioned_tokens[1], tokens[1])
