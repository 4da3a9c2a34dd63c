"""Batch invariance on a CPU, whose libraries promise no order of summing: no two sequences run together."""

import torch

from fp8_server.engine.run.runner import Hidden, Runner
from fp8_server.engine.schedule.plan import StepPlan


class SerialRunner(Runner):
    def run(self, plan: StepPlan) -> Hidden:
        results = {}
        # A single token may attend to pages that a longer chunk of the same step writes.
        for index, chunk in sorted(enumerate(plan.chunks), key=lambda pair: pair[1].length == 1):
            # All its rows go through the last layer, however many are wanted.
            whole = chunk._replace(draws=False, scored=range(chunk.start, chunk.start + chunk.length))
            results[index] = super().run(StepPlan((whole,))).scoring
        drawing, scoring = [], []
        for index, chunk in enumerate(plan.chunks):
            drawing.append(results[index][chunk.length - chunk.draws :])
            scoring.append(results[index][[position - chunk.start for position in chunk.scored]])
        return Hidden(torch.cat(drawing), torch.cat(scoring), None)
