"""What every rank does for an order. The ranks agree on each outcome, so that none goes on with other weights."""

from collections.abc import Callable, Iterable
from itertools import count
from typing import Protocol, TypeVar

from torch import UntypedStorage

from fp8_loaders.updates.adapters import LowRank
from fp8_loaders.updates.tensors import TensorWriter, Weight
from fp8_server.engine import orders
from fp8_server.engine.live.adapters import adapter_reader
from fp8_server.engine.live.memory import Loan
from fp8_server.engine.live.tensors import storages_in
from fp8_server.engine.live.trainer import Link, check_announcement, with_scales
from fp8_server.engine.live.weights import Replacement, ServedWeights, WeightsLostError
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.run.runner import Runner, running_on

Result = TypeVar("Result")
Adapter = dict[str, LowRank]
Prepared = Replacement | Adapter

_SMALL_BYTES = 1 << 20  # Such storages share their allocator's blocks, and may be constants that others use too.


class Peers(Protocol):
    rank: int

    def tell(self, order: orders.Order) -> None: ...

    def gather(self, word: str) -> list[str]: ...


class Changes:
    def __init__(
        self,
        options: EngineOptions,
        runner: Runner,
        context: int,
        weights: ServedWeights | None,
        adapters: Iterable[Adapter],
        peers: Peers | None,
    ) -> None:
        self.peers = peers
        self.fingerprint: str | None = None  # Once the weights have changed.
        self.is_lost = False
        self._options = options
        self._runner = runner
        self._context = context
        self._served = weights
        self._serials = count()
        self.adapters = {next(self._serials): adapter for adapter in adapters}
        self._writer: TensorWriter | None = None
        self._link: Link | None = None
        self._lent_weights: Loan | None = None
        self._lent_cache: Loan | None = None
        self._wants_graphs = runner.has_graphs

    @property
    def is_updating(self) -> bool:
        return self._writer is not None

    @property
    def is_sleeping(self) -> bool:
        return bool(self._lent_weights or self._lent_cache)

    @property
    def has_weights_in_place(self) -> bool:
        return self._lent_weights is None

    @property
    def weights(self) -> ServedWeights:
        if self._served is None:
            raise ValueError("This engine's weights cannot change. Start it with --enable-weight-updates.")
        return self._served

    def prepare(self, order: orders.Loading) -> Prepared:
        """The slow part, which can run in a thread while steps go on."""
        if isinstance(order, orders.LoadWeights):
            return self.weights.prepare(order.model, order.revision, self._options.hub_cache)
        decoder = self._runner.decoder
        if decoder.adapters is None:
            raise ValueError("There are no slots for adapters. Start with --enable-lora, or give LLM max_loras.")
        read = adapter_reader(decoder.architecture, decoder.execution, self._options.hub_cache)
        return read(order, decoder.adapters.most_rank)

    def carry_out(self, order: orders.Order, prepared: Prepared | None = None) -> None:
        """Raises ValueError, on every rank alike, if nothing has changed."""
        with running_on(self._runner.decoder.device):
            self._carry_out(order, prepared)

    def _carry_out(self, order: orders.Order, prepared: Prepared | None) -> None:
        match order:
            case orders.LoadWeights():
                replacement = self._agreed(lambda: prepared or self.prepare(order))
                assert isinstance(replacement, Replacement)
                self._swap(replacement)
            case orders.JoinTrainer():
                self._link = None
                rank = self.peers.rank if self.peers else 0
                self._link = self._agreed(lambda: Link.join(order, rank, self._runner.decoder.device))
            case orders.StartUpdate():
                self._begin()
                self._writer = self.weights.writer()
            case orders.ReceiveWeights():
                self._or_undo(lambda: self._receive(order))
            case orders.FinishUpdate():
                self._or_undo(self._open_writer().finish)
                self._commit(None)
            case orders.CancelUpdate():
                self._undo()
            case orders.Sleep():
                self._sleep()
            case orders.Wake():
                self._wake(order)
            case orders.LoadAdapter():
                adapter = self._agreed(lambda: prepared or self.prepare(order))
                assert isinstance(adapter, dict)
                self.adapters[next(self._serials)] = adapter
            case orders.SeatAdapter(serial, slot):
                assert self._runner.decoder.adapters is not None
                self._runner.decoder.adapters.fill(slot, self.adapters[serial])
            case orders.DropAdapter(serial):
                del self.adapters[serial]

    def write(self, tensors: Iterable[tuple[str, Weight]]) -> None:
        """Within an update, from this process."""
        writer = self._open_writer()

        def write_all() -> None:
            for name, value in tensors:  # A trainer's own code may run here, which must not be in inference mode.
                with running_on(self._runner.decoder.device):
                    writer.write(name, value)

        self._or_undo(write_all)

    def _agreed(self, work: Callable[[], Result]) -> Result:
        if self.peers is None:
            return work()
        try:
            result = work()
        except (ValueError, RuntimeError) as error:
            self.peers.gather(str(error) or repr(error))
            raise
        for rank, complaint in enumerate(self.peers.gather("")):
            if complaint:
                raise ValueError(f"Rank {rank}: {complaint}")
        return result

    def _swap(self, replacement: Replacement) -> None:
        if self.peers and len(set(self.peers.gather(self._agreed(replacement.whole.fingerprint)))) > 1:
            raise ValueError(f"The ranks find different files as {replacement.whole.checkpoint.name}.")
        self._begin()
        self._or_undo(lambda: self.weights.read(replacement))
        self._commit(replacement)
        self.is_lost = False

    def _begin(self) -> None:
        self.weights.begin(self._cache_storages())

    def _commit(self, source: Replacement | None) -> None:
        self._or_undo(self.weights.rebuild)
        self._writer = None
        self.fingerprint = self.weights.commit(source)

    def _or_undo(self, work: Callable[[], None]) -> None:
        try:
            self._agreed(work)
        except BaseException as error:  # Even Ctrl-C must not leave a mix.
            try:
                self._undo()
            except WeightsLostError as loss:
                raise WeightsLostError(f"{error} {loss}") from error
            if isinstance(error, RuntimeError):
                raise ValueError(f"The change failed, and was undone: {error}") from error
            raise

    def _undo(self) -> None:
        was_lost = self.is_lost
        self._writer = None
        self.is_lost = True
        try:
            with running_on(self._runner.decoder.device):
                self._agreed(self.weights.undo)
        except (ValueError, RuntimeError) as error:
            raise WeightsLostError(f"The old weights cannot be brought back: {error}") from error
        self.is_lost = was_lost

    def _open_writer(self) -> TensorWriter:
        if self._writer is None:
            raise ValueError("No update is open. Start one first.")
        return self._writer

    def _receive(self, order: orders.ReceiveWeights) -> None:
        writer = self._open_writer()
        link, self._link = self._link, None  # It is of no more use unless every announced tensor was taken from it.
        if link is None:
            raise ValueError("No trainer is connected. Call /init_weight_transfer_engine first.")
        check_announcement(order, 4 * self.weights.nbytes)
        arrivals = link.receive(order)
        try:
            for name, value in with_scales(arrivals, writer.block_shape):
                writer.write(name, value)
        except ValueError:
            for _ in arrivals:  # Or the trainer would wait in its broadcast, and never hear why.
                pass
            self._link = link
            raise
        self._link = link

    def _cache_storages(self) -> list[UntypedStorage]:
        """Without the stored scales, which are weights."""
        weights = {storage.data_ptr() for storage in self.weights.storages()}
        speculator = self._runner.speculator
        caches = storages_in((self._runner.caches.by_module, speculator and speculator.caches.by_module))
        return [storage for storage in caches if storage.nbytes() and storage.data_ptr() not in weights]

    def _sleep(self) -> None:
        decoder = self._runner.decoder
        self._runner.drop_graphs()
        self._lent_cache = self._lent_cache or Loan(self._cache_storages(), keep_contents=False)
        if self._lent_weights is None:
            held = storages_in((decoder, self._runner.speculator))
            storages = {each.data_ptr(): each for each in (*held, *self.weights.storages())}.values()
            large = [each for each in storages if each.device.type != "cpu" and each.nbytes() > _SMALL_BYTES]
            self._lent_weights = Loan(large, keep_contents=True)

    def _wake(self, order: orders.Wake) -> None:
        def take_back() -> None:
            if order.weights and self._lent_weights:
                self._lent_weights.take_back()
                self._lent_weights = None
            if order.cache and self._lent_cache:
                self._lent_cache.take_back()
                self._lent_cache = None

        try:
            self._agreed(take_back)
            if self._wants_graphs and not (self.is_sleeping or self._runner.has_graphs):
                self._runner.capture_graphs(self._context)
        except (ValueError, RuntimeError) as error:
            self._sleep()  # On every rank, even one that had the room.
            raise ValueError(f"The engine sleeps on. {error}") from error
