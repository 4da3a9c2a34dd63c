"""A GPU's path through the engine, on a CPU: kernels run in Triton's interpreter, and graphs run no Python again."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from fp8.ops.attention import parts
from fp8_server.engine.run.graphs import Graphs

aten = torch.ops.aten
WAITING = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.bincount)


class Tape(TorchDispatchMode):
    """Operations with the very tensors and numbers that they were given, which is all that a CUDA graph keeps."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket not in WAITING, f"{operation} would wait for the device during a capture."
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        if "empty" in operation.__name__:  # No kernel runs while recording, and what it would write may be an index.
            return result.zero_()

        def again():
            for recorded, fresh in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if recorded.data_ptr() != fresh.data_ptr():
                    recorded.copy_(fresh)

        self.steps.append(again)
        return result

    def replay(self):
        for step in self.steps:
            step()


def go_on_as_on_a_gpu(engine, monkeypatch):
    """It may be called between steps, so that the twins can run the prompts, which the interpreter is slow at."""
    launch, recording = InterpretedFunction.run, []

    def launch_or_record(kernel, *args, **kwargs):
        if recording:
            recording[0].steps.append(lambda: launch(kernel, *args, **kwargs))
        else:
            launch(kernel, *args, **kwargs)

    def record(graphs, run):
        with Tape() as tape:
            recording.append(tape)
            result = run()
            recording.clear()
        return tape.replay, result

    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(InterpretedFunction, "run", launch_or_record)
    monkeypatch.setattr(parts, "MOST_PARTS_PER_ROW", 2)  # The interpreter is slow even for programs that do nothing.
    monkeypatch.setattr(Graphs, "_record", record)
    with torch.inference_mode():
        drawn = engine._runner.drawn.clone()
        engine._runner.capture_graphs(engine.info.max_total_tokens)
        engine._runner.drawn.copy_(drawn)
