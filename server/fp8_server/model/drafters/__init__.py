"""What guesses a model's next tokens. The model checks every guess, so a drafter decides only the speed."""

from collections.abc import Callable

from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.checkpoint import Checkpoint
from fp8_loaders.files.settings import Settings
from fp8_server.model.drafters.base import DrafterPlan, Wanted
from fp8_server.model.drafters.dflash import DflashPlan
from fp8_server.model.drafters.draft_model import DraftModelPlan
from fp8_server.model.drafters.eagle3 import Eagle3Plan
from fp8_server.model.drafters.lookup import Lookup
from fp8_server.model.drafters.mtp import MtpPlan, find_mtp


def plan_drafter(name: str | None, wanted: Wanted, open_checkpoint: Callable[[str], Checkpoint]) -> DrafterPlan:
    """Find the drafter that `--drafter` names, and check that it fits. No weight is read."""
    names = find_mtp(wanted.target) if name in (None, "mtp") else None
    if name == "mtp" and names is None:
        raise ValueError(
            f"{wanted.target.plan.checkpoint.name} stores no MTP head in the format of Qwen3.5, GLM or DeepSeek. "
            "Use --drafter ngram, or name a drafter's checkpoint."
        )
    try:
        if names:
            return MtpPlan(names, wanted)
        return Lookup() if name in (None, "ngram") else _plan_checkpoint(open_checkpoint(str(name)), wanted)
    except CheckpointError as error:
        whose = "The MTP head, which --drafter ngram does without" if names else "The drafter"
        raise CheckpointError(*(f"{whose}: {problem}" for problem in error.problems)) from None


def _plan_checkpoint(checkpoint: Checkpoint, wanted: Wanted) -> DrafterPlan:
    config = Settings(checkpoint.config, "config.json: ")
    key = "speculators_model_type" if config.has("speculators_model_type") else "architectures"
    kind = " ".join(config.texts(key)).lower()
    if kind in ("dflash", "dflashdraftmodel"):
        return DflashPlan(checkpoint, wanted)
    if (key != "architectures" and kind != "eagle3") or "dflash" in kind or "dspark" in kind:
        raise config.refuse(key, "That drafter is not supported. Use EAGLE-3, DFlash or an ordinary model.")
    if "eagle3" in kind or config.has("draft_vocab_size"):
        return Eagle3Plan(checkpoint, wanted)
    return DraftModelPlan(checkpoint, wanted)
