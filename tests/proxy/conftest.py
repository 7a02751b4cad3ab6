import asyncio
import inspect

import pytest
import uvloop

from pdtransfer.proxy.fleet.watchdog import Watchdog
from tests.proxy.fakes import Rig


@pytest.fixture
def rig(monkeypatch):
    """`rig.watched` has the URL of each engine whose watchdog would notice a freeze by now."""
    rig, await_first_pings = Rig(), Watchdog._await_first_pings
    rig.watched = set()

    async def note_first_pings(watchdog):
        await await_first_pings(watchdog)
        rig.watched.add(watchdog._engine.url)

    monkeypatch.setattr(Watchdog, "_await_first_pings", note_first_pings)
    return rig


def pytest_pyfunc_call(pyfuncitem):
    """Run an async test on the loop that production uses, and stop whatever it started."""
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}

    async def run():
        async with arguments["rig"]:
            await asyncio.wait_for(test(**arguments), 60)

    uvloop.run(run())
    return True
