"""The real commands, routes and processes over an engine that does what its prompt says, and needs no torch.

    say(TEXT)    generate TEXT, then the end-of-sequence token. Of several, the first that the grammar allows.
    report()     generate the engine's request as JSON.
    fail(N)      fail after N tokens.          crash(N)   raise out of the step after N tokens.
    queue()      never leave the queue.        prefill()  start, but never get to a token.
    gate(PATH)   after one token, wait until that file exists.
    spin(PATH)   after one token, stay inside the step and use the CPU until that file exists.
    cached(N)    say that N tokens of the prompt came from the prefix cache.

Any other prompt gets the alphabet for ever. A token's logprob is -(1 + seed % 7) / 8, and the rest follow at -1 each.
"""

import dataclasses
import itertools
import json
import math
import os
import re
import shutil
import string
import sys
import time
from functools import partial
from pathlib import Path

from tokenizers import AddedToken

from fp8_loaders.files.tokenizer import load_tokenizer
from fp8_server.engine.messages import Failure, Logprobs, StepReport, Token
from fp8_server.engine.options import EngineInfo
from fp8_server.engine.run.grammar import GrammarError, Grammars

BYTE_LEVEL = Path(__file__).parent.parent / "checkpoints" / "base-bf16"
SERVE = (sys.executable, __file__, "serve")
LAUNCHER = (sys.executable, __file__, "launcher")
EOS = 258
WORDS = [" Paris", "ND", ".\n"]  # Tokens of more than a byte.


def write_folder(folder):
    tokenizer = load_tokenizer(BYTE_LEVEL)
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in WORDS])
    tokenizer.save(str(folder / "tokenizer.json"))
    for name in ("chat_template.jinja", "tokenizer_config.json"):
        shutil.copy(BYTE_LEVEL / name, folder)
    return folder


class ScriptedEngine:
    def __init__(self, options):
        if gate := os.environ.get("SCRIPTED_LOAD_GATE"):
            print("Loading", flush=True)
            while not Path(gate).exists():
                time.sleep(0.01)
        self._tokenizer = load_tokenizer(options.model_id)
        size, total = self._tokenizer.get_vocab_size(), options.max_total_tokens or 4096
        summary = {"options": dataclasses.asdict(options)}
        device = "cpu" if options.device == "cpu" else "Scripted Card"
        self.info = EngineInfo(options.model_id, None, None, device, size, (EOS,), total, 8 * total, summary)
        self._grammars = Grammars(options.model_id, size, [EOS])
        self._sequences = {}
        self._waiting = set()
        self._changed = False

    @property
    def has_work(self):
        return bool(self._sequences or self._waiting) or self._changed

    def add(self, request):
        prompt = self._tokenizer.decode(request.prompt, skip_special_tokens=False)
        if "refuse()" in prompt:
            raise ValueError("refused as scripted")
        if "queue()" in prompt:
            self._waiting.add(request.id)
        else:
            self._sequences[request.id] = self._run(request, prompt)

    def abort(self, request_id):
        self._sequences.pop(request_id, None)
        self._waiting.discard(request_id)
        self._changed = True

    def step(self):
        self._changed = False
        tokens, failures, started = [], [], []
        for request_id, sequence in list(self._sequences.items()):
            try:
                result = next(sequence)
            except GrammarError as error:
                result = Failure(request_id, str(error))
            if result == "started":
                started.append(request_id)
            elif result:
                (failures if isinstance(result, Failure) else tokens).append(result)
                if isinstance(result, Failure) or result.finish_reason:
                    del self._sequences[request_id]
        method = "prefill" if started else "decode" if tokens or failures else None
        time.sleep(0.0001 if method else 0.005)
        running = len(self._sequences)
        return StepReport(tokens, failures, started, method, 0.001, running, len(self._waiting), 16 * running)

    def close(self):
        self._grammars.close()

    def _run(self, request, prompt):
        yield "started"
        while "prefill()" in prompt:
            yield None
        orders = dict(re.findall(r"(fail|crash|gate|spin|cached)\((.*?)\)", prompt))
        for count, token_id in enumerate(self._token_ids(request, prompt)):
            if orders.get("crash") == str(count):
                raise RuntimeError("crashed as scripted")
            if orders.get("fail") == str(count):
                yield Failure(request.id, "failed as scripted")
            while count == 1 and "gate" in orders and not Path(orders["gate"]).exists():
                yield None
            while count == 1 and "spin" in orders and not Path(orders["spin"]).exists():
                pass
            cached = 0 if count else int(orders.get("cached", 0))
            reason = "eos_token" if token_id == EOS and not request.ignore_eos else None
            scores = None
            if count == 0 and request.prompt_logprobs is not None:
                scores = [_logprobs(request, each, request.prompt_logprobs) for each in request.prompt[1:]]
            logprobs = None if request.logprobs is None else _logprobs(request, token_id, request.logprobs)
            yield Token(
                request.id,
                token_id,
                "length" if count + 1 == request.max_new_tokens else reason,
                logprobs,
                scores,
                cached,
            )

    def _token_ids(self, request, prompt):
        texts = re.findall(r"say\((.*?)\)", prompt, re.DOTALL)
        if "report()" in prompt:
            report = dataclasses.asdict(request) | dataclasses.asdict(request.sampling) | {"text": prompt}
            texts = [json.dumps(report | {"prompt": len(request.prompt), "sampling": None}).replace("<", r"\u003c")]
        scripts = [[*self._tokenizer.encode(text).ids, EOS] for text in texts]
        if request.sampling.grammar and "report()" not in prompt:
            scripts = [script for script in scripts if self._allows(request.sampling.grammar, script)]
            if not scripts:
                raise GrammarError("the grammar allows nothing that was scripted")
        alphabet = itertools.cycle(self._tokenizer.encode(string.ascii_lowercase).ids)
        return itertools.chain(scripts[0] if scripts else [], alphabet)

    def _allows(self, grammar, token_ids):
        matcher = self._grammars.compile(grammar).result()
        try:
            for token_id in token_ids:
                matcher.accept(token_id)
        except GrammarError:
            return False
        return True


def _logprobs(request, token_id, count):
    best = -(1 + request.sampling.seed % 7) / 8
    ruled_out = request.sampling.top_k or math.inf
    rivals = [(token_id + rank) % 256 if rank else token_id for rank in range(count)]
    return Logprobs.of(
        best, [(rival, best - rank if rank < ruled_out else -math.inf) for rank, rival in enumerate(rivals)]
    )


if __name__ == "__main__":
    import scripted  # Under its own name, which the engine's process can import.
    from fp8_server.cli import main, serve
    from fp8_server.cli.serving import set_up

    serve.launch.process.load_engine = scripted.ScriptedEngine
    set_up.Settings = partial(set_up.Settings, **json.loads(os.environ.get("SCRIPTED_SETTINGS", "{}")))
    if planned := os.environ.get("SCRIPTED_SIGNAL"):  # Such as `dropped 15`, once the engine has been launched.
        import signalled
        from fp8_server.api.http import server

        moment, number = planned.split()
        server.prepare_process = partial(getattr(signalled, moment), int(number))
    if sys.argv[1] == "launcher":
        del sys.argv[1]
        main.launcher()
    else:
        main.main()
