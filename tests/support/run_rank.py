"""One rank of several, for each model in turn: `run_rank.py FOLDER RANK SIZE`, with FOLDER/cases.json.

The first rank saves each model's prefill logits, and the logprobs of a greedy continuation.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from fp8_server.engine.messages import Request, Sampling
from fp8_server.engine.options import EngineOptions, Rendezvous
from fp8_server.engine.workers.process import exit_now
from fp8_server.engine.workers.start import follow, start_engine

if __name__ == "__main__":
    folder, rank, size = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    token_ids, cases = json.loads((folder / "cases.json").read_text())
    for name, case in cases.items():
        place = Rendezvous(rank, size, rank, size, f"file://{folder}/{name}.meeting")
        options = EngineOptions(**case, max_batch_size=2, max_batch_total_tokens=512, rendezvous=place)
        if rank:
            assert follow(options) == 0
        else:
            engine = start_engine(options)
            logits, tokens = engine.logits(token_ids), []
            request = Request(0, token_ids[:40], 4, ignore_eos=True, logprobs=0)
            if options.speculate:  # With two tokens to draw from, lookup is right half of the time.
                sampling = Sampling(temperature=9.0, allowed_token_ids=(5, 6), raw_logprobs=True)
                request = Request(0, token_ids[:40], 30, sampling, logprobs=0)
            engine.add(request)
            while engine.has_work:
                report = engine.step()
                tokens += report.tokens
            assert options.drafter != "ngram" or report.drafts.accepted[1]
            decoded = [(token.id, token.logprobs.chosen) for token in tokens]
            torch.save((logits, decoded, len(engine._runner._rooms)), folder / f"{name}.pt")
            engine.close()
            del engine  # NCCL waits for the graphs that use it.
        dist.destroy_process_group()
    exit_now(0)
