"""Python's cycle collector during a run."""

import gc

import pytest
from support import numbered, rows_of

import nightmill


@pytest.mark.parametrize("is_on", [True, False])
def test_it_waits_for_a_whole_window_of_calls_and_is_put_back(server, is_on):
    before, during = gc.get_threshold(), []

    async def ask(row, ctx):
        await ctx.ask("The same for all", temperature=0)
        during.append(gc.get_threshold()[0])
        return {}

    users = (700 if is_on else 0, 10, 10)
    gc.set_threshold(*users)
    try:
        nightmill.run(ask, rows_of(numbered(1500)), concurrency=4000, **server.options)
        assert gc.get_threshold() == users
    finally:
        gc.set_threshold(*before)
    assert max(during) >= 60 * 2 * 4000 if is_on else max(during) == 0
