"""Answers `query` and `find` from a *mirror*: a SQLite file with the store's values as JSON, and indexes on them.

- A mirror is made at the first question, and brought up to date before each. It is never a second truth: whenever it is
  in doubt (a crash, another store, a missing or damaged file, too many changes) it is thrown away and made again.
- Each scope has its own mirror, which holds only what that scope may read. So no SQL, error or score can show more.
- The replica reads pages of its store, and gives a small `find` by field about a millisecond (`worker/quick.py`).
  All else is done in worker processes, which can be killed.
"""
