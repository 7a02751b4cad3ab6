"""Streamed answers from real servers, read as a client does."""

import json
import threading
import time

import requests

from tests.vllm.servers import REQUEST_S


class Stream(threading.Thread):
    """It is read on a thread of its own. A body with `messages` is a chat."""

    def __init__(self, server, body):
        super().__init__(daemon=True)
        path = "chat/completions" if "messages" in body else "completions"
        self._url = f"{server.url}/v1/{path}"
        usual = {"model": "m", "temperature": 0, "stream_options": {"include_usage": True}}
        self._body = usual | body | {"stream": True}
        self.events, self.times, self.is_done = [], [], False
        self.start()

    def run(self):
        with requests.post(self._url, json=self._body, stream=True, timeout=REQUEST_S) as reply:
            self.headers = reply.headers
            for line in filter(None, reply.iter_lines(chunk_size=None, delimiter=b"\n")):
                self.times.append(time.monotonic())
                if line == b"data: [DONE]":
                    self.is_done = True
                else:
                    self.events.append(json.loads(line.removeprefix(b"data: ")))

    def whole(self):
        self.join(10 * REQUEST_S)
        return self

    @property
    def choices(self):
        return [choice for event in self.events for choice in event.get("choices", ())]

    def text(self, *fields):
        holders = [choice.get("delta", choice) for choice in self.choices]
        return "".join(x.get(name) or "" for x in holders for name in fields or ("text", "content"))

    def answer(self):
        """Return all that must not depend on which decoders gave it."""
        assert self.whole().is_done, self.events[-1:]
        counts = "prompt_tokens", "completion_tokens", "total_tokens"
        return {
            "text": self.text(),
            "reasoning": self.text("reasoning"),
            "ends": [
                (x["finish_reason"], x["stop_reason"]) for x in self.choices if x["finish_reason"]
            ],
            "roles": sum("role" in choice.get("delta", ()) for choice in self.choices),
            "usage": [self.events[-1]["usage"][name] for name in counts],
            "identities": len({(event["id"], event["created"]) for event in self.events}),
            "token_ids": [x for choice in self.choices for x in choice.get("token_ids") or ()],
        }

    @property
    def longest_gap_s(self):
        return max(
            later - earlier for earlier, later in zip(self.times, self.times[1:], strict=False)
        )
