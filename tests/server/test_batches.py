"""Small lookups that share a read."""

import asyncio

import kvexport
from kvexport.server.messages import LookupRequest, TableQuery
from kvexport.server.service import metrics
from kvexport.server.service.service import Service
from kvexport.server.settings import Settings


def test_a_caller_that_gives_up_leaves_the_others_their_answers(redis_url):
    async def main():
        service = Service(Settings(redis_url, queue_timeout=60), metrics.report)

        async def ask():
            request = LookupRequest({"t": TableQuery([7])})
            return await service.lookup("m", request, lambda answer: answer.tables["t"].vectors.item(), as_text=False)

        await ask()
        impatient, patient = asyncio.create_task(ask()), asyncio.create_task(ask())
        await asyncio.sleep(0)  # Both are now in one batch.
        impatient.cancel()
        return await patient

    with kvexport.open_store(redis_url) as store, store.writer("m") as writer:
        writer.add_rows("t", [7], [[0.5]])
    assert asyncio.run(main()) == 0.5
