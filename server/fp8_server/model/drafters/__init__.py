"""What guesses a model's next tokens. The model checks every guess, so a drafter decides only the speed."""

from fp8_server.model.caches import SHIFTS
from fp8_server.model.drafters.base import DrafterPlan
from fp8_server.model.drafters.lookup import Lookup
from fp8_server.model.planning import PlannedModel


def plan_drafter(name: str | None, target: PlannedModel) -> DrafterPlan:
    """Find the drafter that `--drafter` names, and check that it fits. No weight is read."""
    if any(type(state.kind) not in SHIFTS for state in target.architecture.states().values()):
        raise ValueError("--speculate does not work with a model that has recurrent layers. Leave it out.")
    if name not in (None, "ngram"):
        raise ValueError(f"--drafter {name} is not supported. Use ngram.")
    return Lookup()
