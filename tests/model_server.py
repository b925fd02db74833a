"""Servers on loopback. `ModelServer` imitates Chat Completions, and refuses what OpenAI refuses."""

import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_ids = itertools.count()


def calls(name, arguments="{}", **fields):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": f"call_{next(_ids)}", "type": "function", "function": {"name": name, "arguments": text}} | fields


class Server(ThreadingHTTPServer):
    """`respond(path, body)` gives a status, a body and perhaps headers."""

    def __init__(self, respond):
        self.respond = respond
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class ModelServer(Server):
    """Each step of `script` is a text, a call, a list of calls, or a function of the request. The last repeats."""

    def __init__(self):
        super().__init__(self._complete)
        self.url += "/v1"
        self.requests = []
        self.script = ["Hello."]

    def tool_names(self, request):
        return [tool["function"]["name"] for tool in self.requests[request].get("tools", ())]

    def texts(self, role, request=-1):
        return [message["content"] for message in self.requests[request]["messages"] if message["role"] == role]

    def _complete(self, path, request):
        if path != "/v1/chat/completions":
            return 404, {"error": {"message": "no such route"}}
        if problem := _problem_with(request):
            return 400, {"error": {"message": problem}}
        self.requests.append(request)
        step = self.script.pop(0) if len(self.script) > 1 else self.script[0]
        step = step(request) if callable(step) else step
        if isinstance(step, tuple):
            return step
        said = (
            {"content": step} if isinstance(step, str) else {"tool_calls": [step] if isinstance(step, dict) else step}
        )
        reason = "stop" if isinstance(step, str) else "tool_calls"
        return 200, {"choices": [{"index": 0, "finish_reason": reason, "message": {"role": "assistant"} | said}]}


def _problem_with(request):
    if request.get("tools") == []:
        return "tools may not be empty"
    if not all(re.fullmatch(r"[\w-]{1,64}", tool["function"]["name"], re.ASCII) for tool in request.get("tools", ())):
        return "illegal tool name"
    open_calls, seen = [], set()
    for message in request["messages"]:
        if message["role"] == "tool":
            if message["tool_call_id"] not in open_calls:
                return "a result without its call"
            open_calls.remove(message["tool_call_id"])
        elif open_calls:
            return "a call without its result"
        for call in message.get("tool_calls", ()):
            if not call["id"] or call["id"] in seen or not isinstance(json.loads(call["function"]["arguments"]), dict):
                return "a call with a bad id or bad arguments"
            open_calls.append(call["id"])
            seen.add(call["id"])
    return "a call without its result" if open_calls else None


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.last_headers = self.headers
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, body, *headers = self.server.respond(self.path, json.loads(sent or "null"))
        payload = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (
            {"Content-Type": "application/json", "Content-Length": len(payload)} | dict(*headers)
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(payload)

    do_GET = do_HEAD = do_POST

    def log_message(self, *_):
        pass
