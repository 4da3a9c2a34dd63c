import asyncio
import gc
import weakref

from fp8_server.engine.workers.garbage import collection_deferred, importing
from fp8_server.engine.workers.process import EngineProcess
from idle_engine import IdleEngine


class Cycle:
    def __init__(self):
        self.itself = self


def test_the_collector_rests_until_the_woken_tasks_have_run():
    async def is_enabled_after(future):
        await future
        return gc.isenabled()

    async def main():
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        task = loop.create_task(is_enabled_after(future))
        await asyncio.sleep(0)
        gc.collect(0)
        with collection_deferred(loop):
            future.set_result(None)
        return await task, gc.isenabled()

    assert asyncio.run(main()) == (False, True)


def test_garbage_is_freed_though_one_step_follows_another_at_once():
    async def main():
        loop = asyncio.get_running_loop()
        alive = weakref.WeakSet()
        for _ in range(200):
            with collection_deferred(loop):
                for _ in range(100):
                    alive.add(Cycle())
            await asyncio.sleep(0)
        return len(alive)

    assert asyncio.run(main()) < 5000


def test_an_engines_collections_pass_over_all_that_it_made_while_loading():
    with EngineProcess(IdleEngine, gc.enable) as engine:
        info = engine.wait_until_ready()

    assert info.collectable_objects < 1000 < IdleEngine.OBJECTS


def test_the_collector_rests_during_an_import_and_then_finds_new_garbage():
    with importing():
        was_enabled = gc.isenabled()
    garbage = weakref.ref(Cycle())
    cycles = [Cycle() for _ in range(10000)]

    assert not was_enabled
    assert garbage() is None, f"Making {len(cycles)} objects set off no collection."
