"""One rank of several, for each model in turn: `run_rank.py FOLDER RANK SIZE`, with FOLDER/cases.json.

The first rank saves each model's prefill logits, and the logprobs of a greedy continuation.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from fp8_server.engine.messages import Request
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
            engine.add(Request(0, token_ids[:40], 4, ignore_eos=True, logprobs=0))
            while engine.has_work:
                tokens += engine.step().tokens
            decoded = [(token.id, token.logprobs.chosen) for token in tokens]
            torch.save((logits, decoded, len(engine._runner._rooms)), folder / f"{name}.pt")
            engine.close()
            del engine  # NCCL waits for the graphs that use it.
        dist.destroy_process_group()
    exit_now(0)
