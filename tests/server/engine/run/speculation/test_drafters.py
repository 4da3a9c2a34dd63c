"""A wrong drafter still gives right text. So each one's own logits are compared with an oracle's, inside the engine."""

import json
import random
from dataclasses import replace

import pytest
import torch
import typer
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import heads
from checkpoints import CHECKPOINTS, relative_error
from drafting import assert_same_replies, replay_on_cpu, run
from exports import GROUPED, HYBRID, SPARSE, draft_of, random_model
from fp8_server import LLM
from fp8_server.cli.inspect import inspect
from fp8_server.engine.messages import Request, Sampling
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.run.speculation.speculator import _Round
from fp8_server.engine.workers.start import start_engine
from heads import COMPARED_TOKENS, DEPTH, LENGTH, PROMPT

SLOW = pytest.mark.slow
EXACT = {"device": "cpu", "dtype": "float32", "weight_only": True, "max_total_tokens": 128, "max_batch_size": 3}
LATENT = GROUPED | {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
LATENT |= {"v_head_dim": 16, "num_key_value_heads": 4, "first_k_dense_replace": 1}
WITH_MTP = {
    "qwen3_5_text": HYBRID | {"num_key_value_heads": 2},
    "qwen3_next": HYBRID | SPARSE | {"num_key_value_heads": 2, "shared_expert_intermediate_size": 48},
    "glm4_moe": GROUPED | {"num_key_value_heads": 2, "head_dim": 16, "num_nextn_predict_layers": 1},
    "deepseek_v3": LATENT | {"num_nextn_predict_layers": 1},
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target") / "model"
    draft_of(heads.target_model(), folder)
    return str(folder)


def assert_draft_logits(options, text, wanted, monkeypatch):
    """`wanted` is [position of the row that drew, depth, token], given the text's true tokens as the earlier drafts.

    Prompts come in chunks and share a page. Rounds have any number of drafts, and accept any number of those.
    """
    engine = start_engine(replace(options, speculate=DEPTH, max_batch_prefill_tokens=19))
    speculator, luck, compared = engine._runner.speculator, random.Random(0), set()
    following = [*text.tolist(), *[0] * 9]

    def draw(start, logits, index):
        spans = next(iter(start.unshifted.batches.values())).spans[:: start.block]
        drafts = torch.zeros_like(start.tokens)
        for row, span in enumerate(spans):
            position = span.start + int(start.accepted[row])
            drafts[row] = following[position + 2 + index]
            if position + DEPTH + 2 < LENGTH:
                error = relative_error(logits[row, COMPARED_TOKENS], wanted[position, index])
                assert error < 1e-4, (position, index)  # float32 rounding.
                compared.add((index, int(start.accepted[row])))
        return drafts

    draft = speculator._drafter.draft
    monkeypatch.setattr(_Round, "draw", draw)
    speculator._drafter.draft = lambda *given: [each ^ (luck.random() < 0.2) for each in draft(*given)]
    speculator.pacing.choose = lambda sequences, most: luck.choice([0, 1, most, most, most])
    replay_on_cpu(engine, monkeypatch)
    lengths = (len(PROMPT), len(PROMPT) + 2, len(PROMPT) + 7)

    replies, _ = run(engine, [Request(n, text[:n].tolist(), LENGTH - n, ignore_eos=True) for n in lengths])

    assert [[token.id for token in replies[n]] for n in lengths] == [text[n:].tolist() for n in lengths]
    assert {index for index, _ in compared} == set(range(DEPTH))
    assert {0, DEPTH} <= {accepted for _, accepted in compared}


@pytest.mark.parametrize(
    "name", [name if "-" not in name else pytest.param(name, marks=SLOW) for name in heads.CONFIGS]
)
def test_eagle3_and_dflash_give_the_logits_of_their_oracles(target, tmp_path, monkeypatch, name):
    stored = load_file(heads.STORED_LOGITS)
    options = EngineOptions(target, drafter=heads.write_drafter(name, tmp_path / name), **EXACT)

    assert_draft_logits(options, stored["text"], stored[name], monkeypatch)


@pytest.mark.parametrize(
    "family", [name if n == 0 else pytest.param(name, marks=SLOW) for n, name in enumerate(WITH_MTP)]
)
@torch.no_grad()
def test_mtp_gives_the_logits_of_transformers(tmp_path, monkeypatch, family):
    from transformers.modeling_layers import MtpLayer

    model = random_model(family, **WITH_MTP[family])
    body = model.model
    head = MtpLayer(model.config, type(body.layers[-1]), type(body.norm), layer_idx=1).eval()
    weights = heads.randomized({name: tensor.shape for name, tensor in head.state_dict().items()})
    head.load_state_dict(weights)
    names = {"mtp_block.": "", "post_norm.": "shared_head.norm."}
    if is_qwen := family.startswith("qwen"):
        names = {"mtp_block.": "layers.0.", "post_norm.": "norm.", "eh_proj.": "fc."}
        names |= {"enorm.": "pre_fc_norm_embedding.", "hnorm.": "pre_fc_norm_hidden."}
    draft = draft_of(model, tmp_path / "plain")
    for name, tensor in weights.items():
        first, dot, rest = name.partition(".")
        draft.tensors[("mtp." if is_qwen else "model.layers.2.") + names.get(first + dot, first + dot) + rest] = tensor
    text = heads.greedy_text(model)
    states = body(text[None]).last_hidden_state
    wanted = torch.zeros(LENGTH, DEPTH, len(COMPARED_TOKENS))
    for position in range(len(PROMPT) - 1, LENGTH - DEPTH - 1):
        features = states[:, : position + 1]
        for depth in range(DEPTH):
            positions = torch.arange(1, features.shape[1] + 1)[None]
            angles = body.rotary_emb(features, positions.expand(3, 1, -1) if "3_5" in family else positions)
            mask = torch.full((positions.numel(),) * 2, -torch.inf).triu(1)[None, None]
            newest = head(body.embed_tokens(text[positions]), features, angles, mask, positions, None)[:, -1:]
            wanted[position, depth] = model.lm_head(newest)[0, 0, COMPARED_TOKENS]
            features = torch.cat((features, newest), 1)

    assert_draft_logits(EngineOptions(str(draft.save(tmp_path / "model")), **EXACT), text, wanted, monkeypatch)


@torch.no_grad()
def test_a_draft_model_gives_the_logits_of_transformers(target, tmp_path, monkeypatch):
    small = random_model("mistral", sliding_window=9, num_key_value_heads=1, hidden_size=32)
    draft_of(small, tmp_path / "small")
    text = load_file(heads.STORED_LOGITS)["text"]
    wanted = small(text[None]).logits[0, 1:, COMPARED_TOKENS].unfold(0, DEPTH, 1).mT

    assert_draft_logits(EngineOptions(target, drafter=str(tmp_path / "small"), **EXACT), text, wanted, monkeypatch)


def test_a_drafter_draws_with_the_targets_noise_so_the_target_itself_is_always_right():
    options = EngineOptions(str(CHECKPOINTS / "ct-block"), **EXACT)
    requests = [Request(n, PROMPT[n:].tolist(), 20, Sampling(temperature=2.0, seed=n), True) for n in range(2)]

    replies, report = run(
        start_engine(replace(options, speculate=3, drafter=options.model_id, fixed_drafts=True)), requests
    )

    assert_same_replies(replies, run(start_engine(options), requests)[0])
    assert report.drafts.accepted == report.drafts.verified
    assert report.drafts.accepted[2] >= 6


def test_a_stored_mtp_head_is_the_default_and_rounding_it_hardly_moves_its_logits(monkeypatch):
    seen, draw = [], _Round.draw
    monkeypatch.setattr(_Round, "draw", lambda start, logits, index: seen.append(logits) or draw(start, logits, index))
    for weight_only in (True, False):
        with LLM(
            CHECKPOINTS / "families/qwen3_5_moe", **EXACT | {"weight_only": weight_only}, speculate=1, fixed_drafts=True
        ) as llm:
            llm.generate([PROMPT.tolist()], 1)

    exact, rounded = seen
    assert 0.02 < relative_error(rounded, exact) < 0.06  # e4m3's noise is 0.026, here in weights and in inputs.


def test_inspect_shows_the_drafter(target, tmp_path):
    drafter = heads.write_drafter("eagle3", tmp_path / "head")

    app = typer.Typer()
    app.command()(inspect)
    flags = [target, "--speculate", "2", "--drafter", drafter]

    shown = json.loads(CliRunner().invoke(app, [*flags, "--json"]).stdout)["drafter"]

    assert (shown["kind"], shown["taps"], len(shown["unquantized_layers"])) == ("eagle3", [2, 3, 4], 9)
    assert "eagle3 from" in CliRunner().invoke(app, flags).stdout


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("eagle3", {"vocab_size": 300}, "vocabulary has 300 tokens, but the model's has 260"),
        ("eagle3", {"hidden_size": 128}, "hidden size of 128, but the model's is 64"),
        ("eagle3", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}}, "the model has 7 layers"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2]}, r"The drafter: fc\.weight"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": "low"}, "list of layer numbers"),
        ("eagle3", {"num_hidden_layers": 2}, "Only EAGLE-3 drafters with one"),
        ("dflash", {"block_size": 3}, "at most 2 tokens"),
        ("dflash", {"dflash_config": {"mask_token_id": 260}}, "mask_token_id"),
        ("dflash-options", {"is_causal": False}, "see later tokens"),
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, "DFlash2DraftModel.*not supported"),
        ("dflash", {"speculators_model_type": "dspark"}, "dspark.*not supported"),
        ("mtp", None, "stores no MTP head"),
        (str(CHECKPOINTS / "families/qwen3_5_moe"), None, "recurrent layers"),
        (str(CHECKPOINTS / "families/glm_moe_dsa"), None, "latent attention"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_with_the_reason(target, tmp_path, name, changes, message):
    drafter = heads.write_drafter(name, tmp_path / "head", **changes) if changes else name

    with pytest.raises(ValueError, match=message):
        LLM(target, speculate=3, drafter=drafter)


@pytest.mark.parametrize(("offsets", "message"), [(None, "d2t must hold"), (torch.full((130,), 131), "model lacks")])
def test_a_reduced_vocabulary_must_map_into_the_models(target, tmp_path, offsets, message):
    drafter = heads.write_drafter("eagle3", tmp_path / "head")
    weights = heads.weights_of("eagle3") | {"d2t": offsets}
    save_file({name: each for name, each in weights.items() if each is not None}, f"{drafter}/model.safetensors")

    with pytest.raises(ValueError, match=message):
        LLM(target, speculate=3, drafter=drafter, device="cpu")
