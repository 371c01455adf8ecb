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
BAD_PROMPT = (400, 413, 422)  # asking again would not help


def ask_model(prompt):
    request = urllib.request.Request(
        f"{BASE_URL}/chat/completions",
        json.dumps({"model": MODEL, "messages": [{"role": "user", "content": prompt}]}).encode(),
        {"Content-Type": "application/json", "Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY', 'none')}"},
    )
    with urllib.request.urlopen(request, timeout=300) as response:
        reply = json.load(response)
    return reply["choices"][0]["message"]["content"], reply["usage"]["total_tokens"]


def work_on(swarm, task):
    swarm.put("status", {"working_on": task.id}, own=True)
    try:
        answer, tokens = ask_model(task.value["prompt"])
    except urllib.error.HTTPError as error:
        reason = f"HTTP {error.code}: {error.read(2000).decode(errors='replace')}"
        print(f"{task.id}: {reason}", file=sys.stderr)
        return task.fail(reason, retry=error.code not in BAD_PROMPT)
    # It goes out even if the lease was lost meanwhile, since the call is paid for.
    with swarm.batch() as batch:
        batch.incr("tokens", tokens)
        batch.append("events/llm", {"task": task.id, "model": MODEL, "tokens": tokens})
        batch.put("status", {"finished": task.id}, own=True)
        batch.put(f"results/{task.id}", {"answer": answer, "lease": task.token})
    batch.receipts[-1].wait()  # a task must not be done while its result is on one disk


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
