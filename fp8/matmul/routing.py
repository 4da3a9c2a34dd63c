"""Which experts each token goes to.

A token and its `choice`-th expert form a pair. Pairs are numbered `choice * tokens + token`.
"""

from typing import NamedTuple

from torch import Tensor


class Routing(NamedTuple):
    experts: Tensor  # int32 [choices, tokens]
    weights: Tensor  # float32 [choices, tokens]
    # The kernels' index: how many pairs each expert has [experts], and their numbers in any order [experts, tokens].
    counts: Tensor | None = None
    members: Tensor | None = None
