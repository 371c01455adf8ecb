"""An agent that answers the tasks of the queue `prompts`, and leaves the answers in results/*."""

import json
import os
import sys
import time
import urllib.error
import urllib.request

import swarmctl

BASE_URL = os.environ["OPENAI_BASE_URL"].rstrip("/")
MODEL = os.environ["MODEL"]
LEASE_SECONDS = float(os.environ.get("LEASE_SECONDS", "30"))
BUDGET = int(os.environ.get("BUDGET", "10000000"))  # tokens, for all the workers together
REQUESTS_PER_MINUTE = int(os.environ.get("REQUESTS_PER_MINUTE", "600"))
MAX_TOKENS = 1000  # of one answer
BAD_PROMPT = (400, 413, 422)  # asking again would not help


def ask_model(prompt):
    body = {"model": MODEL, "messages": [{"role": "user", "content": prompt}], "max_tokens": MAX_TOKENS}
    request = urllib.request.Request(
        f"{BASE_URL}/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json", "Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY', 'none')}"},
    )
    with urllib.request.urlopen(request, timeout=300) as response:
        reply = json.load(response)
    return reply["choices"][0]["message"]["content"], reply["usage"]["total_tokens"]


def work_on(swarm, task):
    prompt = task.value["prompt"]
    swarm.put("status", {"working_on": task.id}, own=True)
    if not swarm.rate_limit("requests", REQUESTS_PER_MINUTE, per=60).acquire(wait=300):
        return task.release()
    # Reserve the most that the call can cost: a token is at least a byte, and the chat's template adds a few.
    reserved = len(json.dumps(prompt)) + 100 + MAX_TOKENS
    try:
        swarm.adjust("spent", reserved, at_most=BUDGET)
    except swarmctl.OutOfBounds:
        task.release()  # it costs the task no attempt
        print("the budget is used up", file=sys.stderr)
        return time.sleep(30)
    try:
        answer, tokens = ask_model(prompt)
    except urllib.error.URLError as error:  # it was refused, or never arrived
        swarm.adjust("spent", -reserved)
        if not isinstance(error, urllib.error.HTTPError):
            raise
        reason = f"HTTP {error.code}: {error.read(2000).decode(errors='replace')}"
        print(f"{task.id}: {reason}", file=sys.stderr)
        return task.fail(reason, retry=error.code not in BAD_PROMPT)
    with swarm.transaction() as tx:  # all of it, and only if the task is still ours
        tx.put(f"results/{task.id}", {"answer": answer})
        tx.incr("tokens", tokens)
        tx.append("events/llm", {"task": task.id, "model": MODEL, "tokens": tokens})
        tx.adjust("spent", tokens - reserved)
        tx.put("status", {"finished": task.id}, own=True)
        tx.done(task)


def main():
    with swarmctl.connect() as swarm:
        while True:
            try:
                if task := swarm.queue("prompts").take(ttl=LEASE_SECONDS, wait=3600):
                    with task:
                        work_on(swarm, task)
            except Exception as error:  # the task has failed with it, and will be offered again
                print(f"going on after: {error!r}", file=sys.stderr)
                time.sleep(1)


if __name__ == "__main__":
    main()
