"""A screen of the output layer changes no reply, whatever else a request or the engine does."""

import pytest
import torch

from checkpoints import CHECKPOINTS, expected
from exports import draft_of, random_model, retrained
from fp8.ops.screening import Screen
from fp8_server import LLM
from fp8_server.engine.messages import Request, Sampling
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.run import memory
from numerics import ON_GPU

NAME = "ct-dynamic-ignore"
IDS = expected(NAME)["input_ids"].tolist()
SMALL = {"max_batch_size": 2, "max_batch_prefill_tokens": 48, "max_batch_total_tokens": 2048, "max_total_tokens": 128}


@pytest.fixture
def screened(monkeypatch):
    """Starts a model with a screen, however small it is. The list has the rows of each of the screen's uses."""
    uses, contenders = [], Screen.contenders

    def start(model, **options):
        with monkeypatch.context() as patch:
            patch.setattr("fp8_server.engine.workers.start.screen_for", lambda weight, _: Screen.of(weight))
            llm = LLM(model, **SMALL | options)
        uses.clear()
        return llm

    monkeypatch.setattr(Screen, "contenders", lambda self, hidden: uses.append(len(hidden)) or contenders(self, hidden))
    return start, uses


def replies(llm, **fields):
    return [reply.token_ids for reply in llm.generate([IDS[:20], IDS[20:30]], 4, ignore_eos=True, **fields)]


@pytest.mark.parametrize(
    ("model", "options"),
    [(NAME, {}), (NAME, {"speculate": 2, "fixed_drafts": True}), ("families/qwen3_5_moe", {})],
    ids=["plain", "drafts", "recurrent state"],
)
def test_greedy_replies_stay_the_same(screened, model, options):
    start, uses = screened
    with LLM(CHECKPOINTS / model, **SMALL | options) as whole, start(CHECKPOINTS / model, **options) as llm:
        assert replies(llm) == replies(whole) and uses


def test_a_tied_layer_with_a_soft_cap_gives_the_same_replies(screened, tmp_path):
    start, uses = screened
    model = random_model("gemma3_text", num_key_value_heads=2, head_dim=16, final_logit_softcapping=5.0)
    folder = draft_of(model, tmp_path / "source").save(tmp_path / "model")
    with LLM(folder, **SMALL) as whole, start(folder) as llm:
        assert replies(llm) == replies(whole) and uses


def test_requests_that_need_other_scores_than_the_best_get_them_all(screened):
    start, uses = screened
    with start(CHECKPOINTS / NAME) as llm:
        for fields in (
            {"temperature": 0.5},
            {"logprobs": 0},
            {"presence_penalty": 1.0},
            {"logit_bias": {3: 1.0}},
            {"allowed_token_ids": [3, 4]},
            {"min_tokens": 2},
        ):
            replies(llm, **fields)
            assert not uses, fields


def test_a_greedy_request_does_not_take_the_scores_from_its_neighbour(screened):
    start, uses = screened
    with start(CHECKPOINTS / NAME) as llm:
        engine = llm._engine._engine
        engine.add(Request(0, IDS[:9], 4, ignore_eos=True))
        engine.add(Request(1, IDS[9:20], 4, Sampling(temperature=1.0), ignore_eos=True))
        tokens = [token for _ in range(5) for token in engine.step().tokens]

        assert len(tokens) == 8 and not uses


def test_the_screen_follows_a_swap(screened, tmp_path):
    start, uses = screened
    new = retrained(NAME).save(tmp_path)
    with LLM(new, **SMALL) as fresh, start(CHECKPOINTS / NAME) as llm:
        head = llm._engine._engine._runner.decoder.head
        llm.load_weights(new)

        assert all(map(torch.equal, head.screen, Screen.of(head.screenable)))
        assert replies(llm) == replies(fresh) and uses


@ON_GPU
def test_the_screen_leaves_the_gpu_during_sleep_and_comes_back(screened, tmp_path):
    start, uses = screened
    model = random_model("llama", vocab_size=32768)  # Small tensors stay where they are.
    with start(draft_of(model, tmp_path / "source").save(tmp_path / "model")) as llm:
        before, codes = replies(llm), llm._engine._engine._runner.decoder.head.screen.codes
        llm.sleep()
        assert not codes.untyped_storage().nbytes()
        llm.wake()
        uses.clear()

        assert replies(llm) == before and uses


@ON_GPU
def test_only_a_large_layer_gets_a_screen_and_only_from_plenty_of_memory(device, monkeypatch):
    weight, options = torch.zeros(32768, 4096, dtype=torch.bfloat16, device=device), EngineOptions("")
    monkeypatch.setattr(memory, "_free_bytes", lambda *_: 4 << 30)

    assert memory.screen_for(weight, options).weight is weight
    assert memory.screen_for(weight[:-1], options) is None
    assert memory.screen_for(weight, EngineOptions("", batch_invariant=True)) is None
    monkeypatch.setattr(memory, "_free_bytes", lambda *_: 3 << 30)
    assert memory.screen_for(weight, options) is None
