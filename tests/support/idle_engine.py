"""An engine without a model, which tells how much the cycle collector of its process has to walk."""

import gc
from types import SimpleNamespace


class IdleEngine:
    OBJECTS = 10000
    has_work = False

    def __init__(self):
        self._modules = [[] for _ in range(self.OBJECTS)]

    @property
    def info(self):
        return SimpleNamespace(device_name="cpu", collectable_objects=len(gc.get_objects()))

    def close(self):
        pass
