"""Whether a `with task` block was left because the program was told to stop, and not because the task went wrong.

Most cancellations and exits are failures: if they released it, a task that always runs into its `wait_for`, or calls
`sys.exit`, would be tried for ever. No signal handler is installed for this, since those belong to the program.
"""

from __future__ import annotations

import signal
from functools import partial
from traceback import walk_tb


def is_stop(raised: BaseException | None) -> bool:
    """Ctrl-C, or an exit from the handler of SIGTERM or SIGINT."""
    if not isinstance(raised, SystemExit):
        return isinstance(raised, KeyboardInterrupt)
    handlers = {getattr(_handler_of(number), "__code__", None) for number in (signal.SIGTERM, signal.SIGINT)}
    return any(frame.f_code in handlers for frame, _ in walk_tb(raised.__traceback__))


async def is_cancelled_by_stop() -> bool:
    """Within a cancelled task: whether `asyncio.run` is winding up for one of those reasons."""
    import asyncio
    import sys

    # From Python 3.11 it takes the first Ctrl-C itself, cancels the main task, and says so nowhere else.
    if getattr(getattr(_handler_of(signal.SIGINT), "__self__", None), "_interrupt_count", 0):
        return True
    # Otherwise it cancels the tasks while it handles what ended the loop, which shows only outside any coroutine.
    loop = asyncio.get_running_loop()
    handled: asyncio.Future[bool] = loop.create_future()
    loop.call_soon(lambda: None if handled.cancelled() else handled.set_result(is_stop(sys.exc_info()[1])))
    return await handled


def _handler_of(number: int) -> object:
    handler = signal.getsignal(number)
    return handler.func if isinstance(handler, partial) else handler
