"""The HTTP side of changing a running engine: what it serves now, and what the operator lets it read."""

import asyncio
import logging
import os
from fnmatch import fnmatchcase
from pathlib import Path

from fp8_server.api.http.dispatcher import Dispatcher
from fp8_server.api.http.errors import ApiError, invalid, overloaded, unhealthy
from fp8_server.api.http.settings import Settings
from fp8_server.engine import orders
from fp8_server.engine.options import EngineInfo
from fp8_server.engine.workers.process import EngineProcess
from fp8_server.text.errors import quoted

logger = logging.getLogger(__name__)

_BASE_ADAPTER = "__base_model__"  # TGI's name for none.
_TGI_MODEL = "tgi"  # What its clients send as `model`.
_MOST_ORDERS = 64


class Control:
    def __init__(self, engine: EngineProcess, dispatcher: Dispatcher, info: EngineInfo, settings: Settings) -> None:
        self.status = orders.Status("0", info.summary.get("fingerprint"), info.model_sha, info.adapters)
        self.adapters = dict(info.adapters)
        self.base_names = {*settings.served_model_names, settings.model_id, _TGI_MODEL, _BASE_ADAPTER, ""}
        self.takes_adapters = info.adapter_slots > 0
        self._engine = engine
        self._dispatcher = dispatcher
        self._settings = settings
        self._pending: set[asyncio.Future[str | None]] = set()
        self._deadline: asyncio.TimerHandle | None = None
        if info.takes_updates:
            dispatcher.change_weights(self.status.version)
        dispatcher.on_close.append(self._fail_pending)

    def adapter_for(self, adapter_id: str | None, model: str | None) -> str | None:
        """With adapters, an unknown `model` is an error: the base model must not answer for a misspelt adapter."""
        name = adapter_id or (model if self.takes_adapters else None)
        if name is None or name in self.base_names:
            return None
        if name not in self.adapters:
            field = "adapter_id" if adapter_id else "model"
            raise invalid(f"`{field}` is {quoted(name)}, which is not loaded. See /v1/models.", status=404)
        return name

    async def order(self, order: orders.Order) -> None:
        """It is carried out even if the caller stops waiting."""
        if error := await asyncio.shield(self._send(order)):
            self._dispatcher.check_health()
            raise ApiError(400, "validation", error)

    def allowed_source(self, name: str) -> str:
        """A folder without its links, or a hub id. The refusal does not tell whether a path exists."""
        sources = self._settings.weight_sources
        path = Path(os.path.realpath(os.path.expanduser(name)))  # noqa: PTH111 (Path's raises for an unknown user)
        if any(source.startswith("/") and path.is_relative_to(source) for source in sources):
            return str(path)
        ids = (source for source in sources if not source.startswith(("/", "tcp://")))
        is_id = name.count("/") == 1 and ".." not in name and not os.path.lexists(name)
        if is_id and any(fnmatchcase(name, pattern) for pattern in ids):
            return name
        raise _forbidden(name)

    def require_allowed_trainer(self, host: str) -> None:
        if f"tcp://{host}" not in self._settings.weight_sources:
            raise _forbidden(f"tcp://{host}")

    def _send(self, order: orders.Order) -> asyncio.Future[str | None]:
        self._dispatcher.check_health()
        if len(self._pending) >= _MOST_ORDERS:
            raise overloaded(f"{len(self._pending)} changes are waiting")
        if self._deadline and isinstance(order, orders.ReceiveWeights | orders.FinishUpdate):
            self._deadline.cancel()
        answer = asyncio.get_running_loop().create_future()
        self._pending.add(answer)

        def on_done(outcome: orders.Outcome) -> None:
            self._note(outcome.status)
            self._pending.discard(answer)
            if not answer.done():
                answer.set_result(outcome.error)

        self._engine.order(order, on_done)
        return answer

    def _note(self, status: orders.Status) -> None:
        if status.updates != self.status.updates:
            self._dispatcher.change_weights(status.version)
        self.status = status
        self.adapters = dict(status.adapters)
        if self._deadline:
            self._deadline.cancel()
        if status.is_updating:
            self._deadline = asyncio.get_running_loop().call_later(self._settings.update_seconds, self._give_up)

    def _give_up(self) -> None:
        logger.warning("A trainer has been silent for %g s, so its update is undone.", self._settings.update_seconds)
        self._engine.order(orders.CancelUpdate(), lambda outcome: self._note(outcome.status))

    def _fail_pending(self, reason: str) -> None:
        while self._pending:
            self._pending.pop().set_result(unhealthy(reason).message)


def _forbidden(source: str) -> ApiError:
    return ApiError(
        403, "forbidden", f"{quoted(source)} is not among this server's sources. Add it with --weight-source."
    )
