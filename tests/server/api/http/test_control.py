import asyncio
from types import SimpleNamespace

import pytest

from fp8_server.api.http.control import Control
from fp8_server.api.http.errors import ApiError
from fp8_server.api.http.settings import Settings
from fp8_server.engine import orders
from fp8_server.engine.options import EngineInfo


def control_with(engine=None, **settings):
    dispatcher = SimpleNamespace(on_close=[], check_health=lambda: None)
    return Control(engine, dispatcher, EngineInfo("", None, None, "cpu", 9, (), 9, 9, {}), Settings("m", **settings))


def test_a_pattern_of_hub_ids_allows_no_other_owner_and_no_folder_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "acme/local").mkdir(parents=True)
    control = control_with(weight_sources=("acme/*", "other/one"))

    assert [control.allowed_source(name) for name in ("acme/x", "other/one")] == ["acme/x", "other/one"]
    for name in ("acme2/x", "other/two", "acme/local", "acme/../x", "acme/.."):
        with pytest.raises(ApiError, match="--weight-source"):
            control.allowed_source(name)


def test_an_update_is_cancelled_if_its_trainer_falls_silent():
    async def run():
        cancelled = asyncio.Event()

        def order(order, on_done):
            on_done(orders.Outcome(orders.Status(is_updating=isinstance(order, orders.StartUpdate))))
            if isinstance(order, orders.CancelUpdate):
                cancelled.set()

        control = control_with(SimpleNamespace(order=order), update_seconds=0.01)
        await control.order(orders.StartUpdate())
        await control.order(orders.FinishUpdate())
        await asyncio.sleep(0.05)
        assert not cancelled.is_set()
        await control.order(orders.StartUpdate())
        await asyncio.wait_for(cancelled.wait(), 60)

    asyncio.run(run())
