"""A listings pipeline whose feeds come late, twice and out of order: `python pipeline.py NODE`.

Each update is written with the time at which its source knew it, and that is all the coordination
there is. Three feeds and a backfill run at once, and the result is checked against the truth.
NODE is the folder of a running core, which is given the namespace `listings`.
"""

import asyncio
import random
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import foreshore

NS = "listings"
LISTINGS, UPDATES, BATCH = 500, 5_000, 100
START = datetime(2025, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Update:
    listing: str
    known_at: datetime
    # None once the listing has been taken down.
    price: int | None

    def operation(self) -> foreshore.Put | foreshore.Delete:
        if self.price is None:
            return foreshore.Delete(NS, self.listing, timestamp=self.known_at)
        return foreshore.Put(NS, self.listing, {"price": self.price}, timestamp=self.known_at)


def history(chance: random.Random) -> list[Update]:
    """What really happened, in order."""
    return [
        Update(
            f"flat-{chance.randrange(LISTINGS):03}",
            START + timedelta(minutes=minute),
            None if chance.random() < 0.1 else chance.randrange(500, 3_000),
        )
        for minute in range(UPDATES)
    ]


async def deliver(db: foreshore.aio.Db, name: str, updates: list[Update], background: bool) -> None:
    outcomes: Counter[str] = Counter()
    for first in range(0, len(updates), BATCH):
        operations = (update.operation() for update in updates[first : first + BATCH])
        # Independent, so that one bad row would not take its batch with it.
        receipt = await db.write(operations, independent=True, background=background)
        outcomes.update(receipt.outcomes)
        for cause in receipt.rejected.values():
            print(f"{name}: {cause}", file=sys.stderr)
    print(f"{name}:", ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))


async def main(node: str) -> None:
    chance = random.Random(7)
    truth = history(chance)
    archive, recent = truth[: UPDATES * 4 // 5], truth[UPDATES * 4 // 5 :]
    async with foreshore.aio.connect(node) as db:
        with suppress(foreshore.ConditionFailedError):
            await db.create_namespace(NS, mode="timestamp")
        await asyncio.gather(
            deliver(db, "a live feed with gaps", recent[::2], False),
            deliver(db, "a late, shuffled feed", chance.sample(recent, len(recent)), False),
            deliver(db, "a feed that repeats itself", recent[:300] * 3, False),
            # In the background it yields to the feeds, and watchers can tell it from them.
            deliver(db, "the backfill", archive, True),
        )
        stored = {item.id: item.json()["price"] async for item in db.scan(NS)}

    latest = {update.listing: update.price for update in truth}
    if stored != {listing: price for listing, price in latest.items() if price is not None}:
        sys.exit("the listings differ from the truth")
    print(f"{len(stored)} listings have their latest price; {len(latest) - len(stored)} stay down")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(main(sys.argv[1]))
