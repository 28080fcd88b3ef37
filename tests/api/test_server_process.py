import asyncio
import types

import httpx
import pytest
from prefect.client.base import PrefectHttpxAsyncClient

from safelight.api.server_process import RetrySoon


@pytest.mark.parametrize("locked", [1, 3])
def test_prefects_client_is_hurried_once_and_then_backs_off(locked, monkeypatch):
    statuses, waits = [503] * locked + [200], []

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": statuses.pop(0), "headers": []})
        await send({"type": "http.response.body"})

    async def wait(seconds):
        waits.append(seconds)

    async def ask():
        async with PrefectHttpxAsyncClient(transport=httpx.ASGITransport(RetrySoon(app))) as client:
            return await client.get("http://127.0.0.1/api/health")

    monkeypatch.setattr("anyio.sleep", wait)
    monkeypatch.setattr("safelight.api.server_process.time", types.SimpleNamespace(monotonic=lambda: 0.0))
    assert asyncio.run(ask()).status_code == 200
    assert [seconds < 1 for seconds in waits] == [True] + [False] * (locked - 1)
