"""One rank's weights, replaced where they lie. A change is whole or is undone."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import UntypedStorage

from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.checkpoint import Checkpoint, open_checkpoint
from fp8_loaders.files.settings import parse_json, read_bytes
from fp8_loaders.fingerprint import fingerprint
from fp8_loaders.load import reload_weights
from fp8_loaders.plan.load_plan import LoadPlan, plan_load
from fp8_loaders.updates.checkpoints import difference, read_floats
from fp8_loaders.updates.tensors import TensorWriter
from fp8_loaders.weights import LoadedWeights
from fp8_server.engine.live.memory import Backup
from fp8_server.engine.live.tensors import copy_tensors, storages_in
from fp8_server.engine.run.runner import Runner
from fp8_server.model.architecture import Architecture
from fp8_server.model.decoder import Decoder
from fp8_server.model.families import read_config
from fp8_server.model.planning import PlannedModel, shard_model, slices_of

_RESTART = "Start a new server for it."


class WeightsLostError(RuntimeError):
    """A change failed halfway, and the old weights cannot be had."""


class Replacement(NamedTuple):
    """A checkpoint that has passed every check that needs no weight to be read."""

    whole: LoadPlan
    own: LoadPlan | None  # This rank's part. None if it has to be quantized tensor by tensor.


class ServedWeights:
    def __init__(self, whole: PlannedModel, own: PlannedModel, weights: LoadedWeights, runner: Runner) -> None:
        self._whole = whole
        self._own = own
        self._is_split = own.plan is not whole.plan
        self._weights = weights
        self._runner = runner
        self._decoder = runner.decoder
        self._tokenizer = _tokenizer_file(whole.plan.checkpoint.folder)
        self._source: Replacement | None = Replacement(whole.plan, own.plan)  # None once a trainer has changed them.
        self._backup: Backup | None = None
        self._has_rebuilt = False

    @property
    def nbytes(self) -> int:
        return self._whole.plan.nbytes(self._decoder.execution.dtype)

    def storages(self) -> list[UntypedStorage]:
        return storages_in(self._weights)

    def prepare(self, model: str, revision: str | None, cache_dir: str | None) -> Replacement:
        """It touches nothing that is served, so it can run beside steps."""
        checkpoint = open_checkpoint(model, revision=revision, cache_dir=cache_dir)
        self._require_same_model(checkpoint)
        layout = self._whole.architecture.layout()
        is_fp8 = any(product.scheme for product in self._own.plan.products())
        whole = plan_load(checkpoint, layout, quantize="fp8" if is_fp8 else None)
        own = shard_model(self._whole._replace(plan=whole), self._own.shard).plan if self._is_split else whole
        problem = difference(self._own.plan, own)
        if problem and any(part.weight_scale is not None for product in whole.products() for part in product.parts):
            raise CheckpointError(f"{model} is quantized in another way: {problem}. {_RESTART}")
        whole.fetch_weights()
        return Replacement(whole, None if problem else own)

    def begin(self, spare: list[UntypedStorage]) -> None:
        originals = self.storages()
        self._backup = Backup(originals, spare) if Backup.fits(originals, spare) else None
        self._has_rebuilt = False

    def writer(self) -> TensorWriter:
        architecture = self._whole.architecture
        slices = slices_of(architecture, self._own.shard) if self._is_split else {}
        return TensorWriter(architecture.layout(), self._whole.plan, self._own.plan, slices, self._weights)

    def read(self, replacement: Replacement) -> None:
        device = self._decoder.device
        if replacement.own:
            reload_weights(replacement.own, self._weights, device)
            return
        writer = self.writer()
        for name, tensor in read_floats(replacement.whole, device):
            writer.write(name, tensor)
        writer.finish()

    def rebuild(self) -> None:
        """Bring up to date what blocks and backends have derived from the weights."""
        old = self._decoder
        self._has_rebuilt = True
        new = Decoder(old.architecture, self._weights, old.positions, old.execution, old.adapters)
        if screen := old.head.screen:
            new.head.screen = screen  # There is no room for a second one.
            screen.refresh()
        if self._runner.has_graphs:
            copy_tensors(old, new)
        else:
            vars(old).update(vars(new))  # A CPU packs its weights into objects that cannot be written to.

    def commit(self, source: Replacement | None) -> str:
        """Returns the new fingerprint."""
        self._backup = None
        self._source = source
        plan = replace(self._own.plan, checkpoint=source.whole.checkpoint) if source else self._own.plan
        return fingerprint(plan, self._weights)

    def undo(self) -> None:
        backup, self._backup = self._backup, None
        source, self._source = self._source, None
        try:
            if backup:
                backup.restore()
            elif source:
                source.whole.checkpoint.files.require_unchanged()
                self.read(source)
            else:
                raise WeightsLostError("the KV cache had no room for a copy of them, and no checkpoint holds them")
            if self._has_rebuilt or not backup:
                self.rebuild()
        except ValueError as error:
            raise WeightsLostError(str(error)) from error
        self._source = source

    def _require_same_model(self, checkpoint: Checkpoint) -> None:
        served = self._whole.plan.checkpoint
        if _computation(checkpoint) != _computation(served):
            keys = sorted(served.config.keys() | checkpoint.config.keys())
            differing = [key for key in keys if served.config.get(key) != checkpoint.config.get(key)]
            raise CheckpointError(
                f"{checkpoint.name} is another model: its config.json differs in {', '.join(differing)}. {_RESTART}"
            )
        files = (self._tokenizer, _tokenizer_file(checkpoint.folder))
        if all(files) and files[0] != files[1] and _tokens(files[0]) != _tokens(files[1]):
            raise CheckpointError(f"The tokenizer.json of {checkpoint.name} has other tokens. {_RESTART}")


def _computation(checkpoint: Checkpoint) -> Architecture:
    return replace(read_config(checkpoint.config), dtype=None)


def _tokenizer_file(folder: Path) -> bytes:
    """Empty if there is none: trainers often save weights alone."""
    path = folder / "tokenizer.json"
    return read_bytes(path) if path.exists() else b""


def _tokens(content: bytes) -> object:
    match parse_json(content, "tokenizer.json"):
        case {"model": {"vocab": vocabulary}, "added_tokens": list(added)} if all(isinstance(t, dict) for t in added):
            return vocabulary, {(str(token.get("id")), str(token.get("content"))) for token in added}
    return content
