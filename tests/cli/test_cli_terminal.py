"""`chat` in a terminal. The test reads the screen as a person would see it."""

import asyncio
import fcntl
import os
import signal
import struct
import subprocess
import sys
import termios

import pyte
import pytest
from helpers import until

from callboard.testing import call, faults, script, transfer

COLUMNS, ROWS = 60, 50
UP, CTRL_C, CTRL_D = "\x1b[A", "\x03", "\x04"
WITH_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"


class Terminal:
    def __init__(self, *words, inline=True):
        self._screen = pyte.Screen(COLUMNS, ROWS)
        self._screen.write_process_input = self.type
        self._ours, theirs = os.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
        environment = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        self.process = subprocess.Popen(
            [
                sys.executable,
                "-c",
                WITH_TERMINAL,
                "-m",
                "callboard",
                *words,
                *["--address", "inline"] * inline,
            ],
            stdin=theirs,
            env={**environment, "TERM": "xterm"},
        )
        os.close(theirs)
        self._stream = pyte.ByteStream(self._screen)
        asyncio.get_running_loop().add_reader(self._ours, self._read)

    def _read(self):
        try:
            self._stream.feed(os.read(self._ours, 65536))
        except OSError:
            asyncio.get_running_loop().remove_reader(self._ours)

    @property
    def text(self):
        return "\n".join(row.rstrip() for row in self._screen.display).rstrip()

    def type(self, keys):
        os.write(self._ours, keys.encode())

    async def shows(self, text, *, last=False):
        try:
            await until(lambda: self.text.endswith(text) if last else text in self.text)
        except TimeoutError:
            pytest.fail(f"{text!r} did not appear:\n{self.text}")

    async def answer(self, prompt, keys):
        await self.shows(prompt, last=True)
        self.type(keys)

    async def status(self):
        return await asyncio.to_thread(self.process.wait)

    def close(self):
        asyncio.get_running_loop().remove_reader(self._ours)
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()
        os.close(self._ours)


@pytest.fixture
async def terminal(folder):
    opened = []
    yield lambda *words, **how: opened.append(Terminal(*words, **how)) or opened[-1]
    for one in opened:
        one.close()


@pytest.mark.slow
async def test_chat_in_a_terminal(terminal, emulator):
    emulator.play = script(
        triage=[transfer("billing")],
        billing=[
            faults.hang("Withdrawn words. " * 20, after=None),
            "The whole answer.",
            faults.hang("Still thinking about it", after=None),
            call("refund", cents=500),
            lambda request: request.last.text[-11:],
        ],
    )
    screen = terminal("chat", "shop.py")
    await screen.answer("you:", "Helo\x7flo\r")
    await until(lambda: screen.text.count("Withdrawn") == 20)
    emulator.stop()  # Breaks the stream, and the call is tried again.
    emulator.start()
    await screen.shows("billing: The whole answer.")
    assert "Withdrawn" not in screen.text and "triage hands off to billing" in screen.text

    await screen.answer("you:", UP + " again\r")
    await screen.shows("billing: Still thinking")
    assert emulator.requests[-1].last.text == "Hello again"
    screen.type(CTRL_C)
    await screen.shows("The turn is cancelled.")
    await until(lambda: emulator.requests[-1].aborted)

    await screen.answer("you:", "Refund\r")
    await screen.answer("[e]dit:", "e\r")
    await screen.answer('Arguments: {"cents": 500}', "\x7f\x7f}\r")
    await screen.shows("billing: refunded 50")

    await screen.answer("you:", CTRL_D)
    assert await screen.status() == 0
    await screen.shows("To go on: callboard chat shop.py -c")


@pytest.mark.slow
async def test_ctrl_c_in_run_cancels_the_stored_turn(terminal, emulator, callboard):
    emulator.play = lambda request: faults.hang("Still thinking", after=None)
    screen = terminal("run", "shop.py", "Hello", "-c", "case")
    await screen.shows("triage: Still thinking")
    screen.type(CTRL_C)
    assert await screen.status() == 130
    assert "Traceback" not in screen.text
    assert "cancelled" in callboard("show", "-c", "case").out
