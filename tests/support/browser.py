"""Drives headless Chromium over its DevTools pipe, which needs no driver, no library and no socket."""

import json
import os
import shutil
import subprocess

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    # Chromium's sandbox refuses to start as root, which is how containers run tests.
    "--no-sandbox",
    "--disable-gpu",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def find_chromium():
    return next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)


class Browser:
    """One tab. `events` holds what the browser has reported since the last `open`."""

    def __init__(self, program, profile):
        # Chromium reads commands from descriptor 3, and answers on 4.
        self._process = subprocess.Popen(
            [
                "sh",
                "-c",
                'exec "$@" 3<&0 4>&1 >/dev/null 2>&1',
                "sh",
                program,
                f"--user-data-dir={profile}",
                *FLAGS,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self._unread = b""
        self._session = {}
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self.call(f"{domain}.enable")

    def open(self, path, width=1400):
        self.call(
            "Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False
        )
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.reported("Page.loadEventFired"):
            self.events.append(self._receive())

    def reported(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll({selector!r})].map(node => node.textContent)")

    def call(self, method, **params):
        message = {"id": 1, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while "id" not in (answer := self._receive()):
            self.events.append(answer)
        assert "error" not in answer, answer
        return answer["result"]

    def close(self):
        # Chromium shuts down, with all its processes, when the pipe closes.
        self._process.communicate(timeout=60)

    def _receive(self):
        while b"\0" not in self._unread:
            chunk = os.read(self._process.stdout.fileno(), 1 << 16)
            assert chunk, "the browser has exited"
            self._unread += chunk
        message, self._unread = self._unread.split(b"\0", 1)
        return json.loads(message)
