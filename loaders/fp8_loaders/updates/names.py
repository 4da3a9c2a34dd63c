"""Trainers name a model's tensors as transformers holds them, which need not be as its checkpoint stores them."""

import re

from fp8_loaders.plan.layout import ModelLayout

_BODY = re.compile(r"(language_model\.model|model\.language_model|model)\.")


class Names:
    def __init__(self, layout: ModelLayout) -> None:
        self.slots = {slot.module: slot for group in layout.linears.values() for slot in group}
        self.tied = layout.tied
        self._layout = layout
        self._body = next((found[0] for module in self.slots if (found := _BODY.match(module))), "model.")

    def find(self, name: str) -> str | None:
        """The layout's name for a tensor, which may be one that it lacks. None if the model has no use for it."""
        for pattern, replacement in self._layout.renames.items():
            name = re.sub(pattern, replacement, name)
        moved = self._body + name[body.end() :] if (body := _BODY.match(name)) else name
        for each in (name, moved):
            if each in self._layout.tensors or each.rpartition(".")[0] in self.slots:
                return each
        return None if any(re.search(rule, name) for rule in self._layout.unused) else name
