"""The rotary table, against transformers' rotary embedding."""

import copy

import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from fp8_server.model.blocks.rope import rotary_tables
from fp8_server.model.families import read_config

POSITIONS = 2048
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize("head_size", [64, 80])
@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 4.0},
        {**YARN, "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        YARN,
        {"type": "yarn", "factor": 2.0},
        {**YARN, "attention_factor": 0.8, "beta_fast": 16.0, "beta_slow": 2.0},
        {**YARN, "mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False},
    ],
)
def test_the_table_matches_transformers(scaling, head_size):
    config = {"vocab_size": 8, "hidden_size": 4 * head_size, "intermediate_size": 8, "num_hidden_layers": 1}
    config |= {
        "num_attention_heads": 4,
        "max_position_embeddings": POSITIONS,
        "rope_theta": 5e5,
        "rope_scaling": scaling,
    }
    theirs = LlamaRotaryEmbedding(LlamaConfig(**copy.deepcopy(config)))
    cos, sin = theirs(torch.zeros(1), torch.arange(POSITIONS)[None])

    rope = read_config(config | {"model_type": "llama"}).layers[0][0].block.rope
    table = rotary_tables(rope, POSITIONS, torch.device("cpu")).table

    wanted = torch.cat((cos[0, :, : head_size // 2], sin[0, :, : head_size // 2]), dim=1)
    torch.testing.assert_close(table, wanted, rtol=0, atol=POSITIONS * 2**-23)  # A frequency's last bit, that far out.
