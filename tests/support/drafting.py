"""Drafters whose luck a test decides, and the path of recorded graphs on a CPU."""

import random
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8_server.engine.run.graphs import Graphs
from fp8_server.engine.workers import start
from fp8_server.model.caches import Caches
from fp8_server.model.drafters.lookup import History, Lookup


class Seer(Lookup):
    """Knows how `texts` go on, and tells the truth with the given chance. No GPU could record it."""

    texts = ()
    chance = 1.0

    def __init__(self):
        self.random = random.Random(0)

    def draft(self, start, count):
        step = start.step(0)
        pages = step.caches[History.module][:-1].view(-1, PAGE_SIZE)
        drafts = torch.zeros(len(start.tokens), count, dtype=torch.int32)
        for row, span in enumerate(step.batches[History.kind].spans):
            text = [*pages[list(span.pages)].flatten()[: span.start + 1].tolist(), int(start.tokens[row])]
            future = next((each[len(text) :] for each in self.texts if each[: len(text)] == text), [])
            for index, token in enumerate(future[:count]):
                drafts[row, index] = token if self.random.random() < self.chance else (token + 1) % 256
        return list(drafts.T.to(start.tokens.device))


def correct_drafts(engine, replies, chance):
    """Whatever its drafter said, each draft becomes the token that `replies` have there, with the given chance."""
    speculator, luck = engine._runner.speculator, random.Random(0)
    launch = speculator.launch

    def launch_and_correct(drawing):
        count = launch(drawing)
        for (sequence, _), drawn in zip(drawing, speculator.drawn, strict=False):
            done = len(sequence.tokens) - sequence.prompt_length + int(drawn[-1]) + 1
            for index, token in enumerate(replies[sequence.request.id][done : done + count]):
                if luck.random() < chance:
                    drawn[1 + index] = token.id
        return count

    speculator.launch = launch_and_correct


def start_with(drafter, options):
    with mock.patch.object(start, "plan_drafter", return_value=drafter):
        return start.start_engine(options)


def replay_on_cpu(engine, monkeypatch):
    """Steps then run as graphs do: padded, on the tensors and arguments of the recording, and into its results.

    Only the twins get more, since they go by a step's spans where kernels go by its tables.
    """
    tables, step, latest = Caches.tables, Caches.step, {}

    def remember(self, chunks, room):
        latest[self] = chunks
        return tables(self, chunks, room)

    def record(self, run):
        latest.clear()
        result = run()

        def replay():
            for recorded, fresh in zip(tree_leaves(result), tree_leaves(run()), strict=True):
                if recorded is not None:
                    recorded.copy_(fresh)

        return replay, result

    monkeypatch.setattr(Caches, "tables", remember)
    monkeypatch.setattr(Caches, "step", lambda self, chunks, inputs: step(self, latest.get(self, chunks), inputs))
    monkeypatch.setattr(Graphs, "_record", record)
    with torch.inference_mode():
        engine._runner.capture_graphs(engine.info.max_total_tokens)


def run(engine, requests):
    """Each request's tokens, and the last report."""
    tokens = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    while engine.has_work:
        report = engine.step()
        assert not report.failures
        for token in report.tokens:
            tokens[token.request_id].append(token)
    assert report.held_tokens == 0
    return tokens, report


def assert_same_replies(actual, wanted):
    def split(replies):
        tokens = [token for reply in replies.values() for token in reply]
        scored = [each for token in tokens for each in (token.logprobs, *(token.prompt_logprobs or ())) if each]
        values = [value for each in scored for value in (each.chosen, *(value for _, value in each.top))]
        return [token[:3] for token in tokens], torch.tensor(values)

    (tokens, values), (wanted_tokens, wanted_values) = split(actual), split(wanted)
    assert tokens == wanted_tokens
    torch.testing.assert_close(values, wanted_values, rtol=0, atol=1e-3)  # float32 sums in another order.
