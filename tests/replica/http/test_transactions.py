def test_a_transaction_is_made_whole_only_while_its_checks_and_leases_hold(api):
    api("queue_put", (200, 202), queue="tx", value=1, id="t")
    task, claim = api("queue_take", queue="tx", wait=30)["task"], api("claim", key="tx/lock")
    arguments = {
        "checks": [{"key": "tx/a", "context": api("get", key="tx/a")["context"]}],
        "writes": [{"op": "put", "key": "tx/a", "value": 1}, {"op": "adjust", "key": "tx/n", "by": 2}],
        "tasks": [{"queue": "tx-next", "value": 2, "id": "u"}],
        "require": [{"key": "tx/lock", "lease": claim["lease"]}],
        "done": [{"queue": "tx", "lease": task["lease"]}],
    }

    made = api("transaction", (200, 202), **arguments)

    assert (made["values"], made["task_ids"]) == ({"tx/n": 2}, ["u"])
    assert api("wait", key=made["key"], receipt=made["receipt"])["committed"]
    assert api("transaction", 409, **arguments)["error"] == "LeaseLost"
    assert api("transaction", 409, **arguments | {"done": []})["error"] == "Conflict"
    assert [api("queue_counts", queue=name)["ready"] for name in ("tx", "tx-next")] == [0, 1]
    assert api("get", key="tx/n")["value"] == 2


def test_a_transaction_that_is_not_valid_says_which_part(api):
    for arguments, text in (
        ({"checks": {"key": "a"}}, "list of objects"),
        ({"checks": [{"key": "a"}]}, "Item 1 of `checks`"),
        ({"checks": [{"key": "a", "context": "garbled"}]}, "not a context"),
        ({"writes": [{"op": "incr", "key": "a"}, {"op": "get"}]}, "Write 2 of the transaction"),
        ({"tasks": [{"value": 1}]}, "Item 1 of `tasks`"),
        ({"done": [{"queue": "q", "lease": "x"}]}, "Item 1 of `done`"),
    ):
        assert text in api("transaction", 400, **arguments)["message"]


def test_a_bound_and_a_rate_are_refused_with_no_status_that_asks_for_a_retry_at_once(api):
    assert api("adjust", (200, 202), key="quota", by=2, at_most=3)["value"] == 2
    assert api("adjust", 422, key="quota", by=2, at_most=3)["error"] == "OutOfBounds"
    assert api("rate_limit", name="rpm", limit=1, per=3600)["granted"]
    assert api("rate_limit", 429, name="rpm", limit=1, per=3600)["error"] == "RateLimited"


def test_a_stale_check_is_not_hidden_by_a_fresh_one(api):
    stale = {"key": "twice", "context": api("get", key="twice")["context"]}
    api("put", (200, 202), key="twice", value=1)
    fresh = {"key": "twice", "context": api("get", key="twice")["context"]}

    assert "two contexts" in api("transaction", 400, checks=[stale, fresh])["message"]


def test_a_repeat_names_no_task_that_does_not_exist(api):
    tasks = [{"queue": "repeats", "value": 1}, {"queue": "repeats", "value": 2, "id": "named"}]
    first, again = (api("transaction", (200, 202), tasks=tasks, op_id="once")["task_ids"] for _ in range(2))

    assert all(first) and again == [None, "named"]
