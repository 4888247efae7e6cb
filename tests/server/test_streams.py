import asyncio

from tuneloft.server.streams import Feed
from tuneloft.store.database import ChangeWatcher, StoreError


def test_streams_go_on_after_the_database_could_not_be_read(queue, monkeypatch):
    run, changed, faults = queue.start(), ChangeWatcher.changed, [StoreError("The disk is full.")]

    def fail_once(watcher):
        if faults:
            raise faults.pop()
        return changed(watcher)

    async def hear_it_finish():
        feed = Feed(queue.store)
        watching, hearing = asyncio.create_task(feed.watch()), asyncio.create_task(feed.finished(run))
        await asyncio.sleep(0)
        await asyncio.to_thread(queue.until, run)
        ended = await asyncio.wait_for(hearing, 10)
        watching.cancel()
        return ended

    monkeypatch.setattr(ChangeWatcher, "changed", fail_once)

    assert asyncio.run(hear_it_finish()).status == "finished"
    assert not faults
