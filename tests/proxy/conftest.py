import asyncio
import inspect

import pytest
import uvloop

from tests.proxy.fakes import Rig


@pytest.fixture
def rig():
    return Rig()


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
