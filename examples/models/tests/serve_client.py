"""Starts the `serve` example that is named as the argument, and checks it with the official OpenAI client."""

import os
import queue
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai

PATIENCE = 300
lines: "queue.Queue[str]" = queue.Queue()
seen: list[str] = []


def printed(pattern: str) -> "re.Match[str]":
    """The first line of the server's that matches, which no later call finds again."""
    while True:
        for line in seen:
            if found := re.search(pattern, line):
                seen.remove(line)
                return found
        seen.append(lines.get(timeout=PATIENCE))


def check() -> None:
    client = openai.OpenAI(base_url=printed(r"serving (\S+)")[1], api_key="unused", max_retries=0, timeout=PATIENCE)
    model = client.models.list().data[0].id

    def ask(question: str, **options):
        messages = [{"role": "user", "content": question}]
        return client.chat.completions.create(model=model, messages=messages, temperature=0, **options)

    question = "What is the capital of France?"
    whole = ask(question, max_tokens=12)
    text = whole.choices[0].message.content
    assert "Paris" in text and whole.usage.completion_tokens <= 12, whole
    stopped = ask(question, max_tokens=12, stop=" of France").choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (text.split(" of France")[0], "stop"), stopped
    for bad in ({"max_tokens": 0}, {"n": 2}):
        try:
            ask(question, **bad)
            raise AssertionError(f"{bad} was accepted")
        except openai.BadRequestError:
            pass

    def streamed(_: int) -> str:
        return "".join(chunk.choices[0].delta.content for chunk in ask(question, max_tokens=12, stream=True))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(streamed, range(8))) == [text] * 8

    story = "Write a long story about a dragon."
    abandoned = ask(story, max_tokens=1500, stream=True)
    next(abandoned)
    abandoned.close()
    printed("a request was aborted")

    streams = [ask(story, max_tokens=40, stream=True) for _ in range(8)]
    replicas = [next(stream).system_fingerprint for stream in reversed(streams)][::-1]
    assert sorted(replicas) == ["replica-0"] * 4 + ["replica-1"] * 4, replicas
    os.kill(int(printed(r"replica 1 is ready, as process (\d+)")[1]), signal.SIGKILL)
    for replica, stream in zip(replicas, streams):
        try:
            assert list(stream)[-1].choices[0].finish_reason == "length" and replica == "replica-0"
        except openai.APIError:
            assert replica == "replica-1"
    printed("replica 1 is ready")
    assert any(ask(question, max_tokens=1).system_fingerprint == "replica-1" for _ in range(20))


with subprocess.Popen([sys.argv[1], "--listen", "127.0.0.1:0"], stdout=subprocess.PIPE, text=True) as server:
    threading.Thread(target=lambda: [lines.put(line) for line in server.stdout], daemon=True).start()
    try:
        check()
    finally:
        server.terminate()
print("all checks passed")
