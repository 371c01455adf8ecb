"""Some agents of a crawl, in one process: crawler.py PAGES AGENT…. Each page has two others that link to it."""

import asyncio
import sys

import swarmctl

POISON = "7"
SLOW = ("40", "41")
"""Their first holders work on them until they are killed or cut off."""


async def fetch(swarm, queue, task, pages):
    if task.id == POISON:
        raise ValueError("poison")
    await asyncio.sleep(3600 if task.id in SLOW and task.attempts == 1 else 0.2)
    for link in map(str, range(4 * task.value + 1, min(4 * task.value + 9, pages))):
        await (await queue.put(int(link), id=link, max_attempts=3 if link == POISON else 20)).wait()
    await swarm.incr("fetches")
    await (await swarm.put(f"pages/{task.id}", task.attempts)).wait()


async def work(swarm, pages):
    queue = swarm.queue("crawl")
    while True:
        try:
            if task := await queue.take(ttl=5, wait=600):
                async with task:
                    await fetch(swarm, queue, task, pages)
        except (ValueError, swarmctl.Unavailable, swarmctl.LeaseLost, swarmctl.OutcomeUnknown):
            await asyncio.sleep(0.5)


async def main(pages, *agents):
    await asyncio.gather(*[work(swarmctl.connect_async(agent), int(pages)) for agent in agents])


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
