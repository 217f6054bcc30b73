"""Test a team against a real HTTP server on loopback, where a function plays the model."""

from callboard.replay.replays import replay, save_conversations
from callboard.replay.report import ReplayReport
from callboard.testing import faults
from callboard.testing.answers import Answer, Call, assign, call, transfer
from callboard.testing.emulator import Emulator
from callboard.testing.rehearsal import RehearsalWarning, Rehearse
from callboard.testing.request import Refusal, Request, Seen
from callboard.testing.scripts import script

__all__ = [
    "Answer",
    "Call",
    "Emulator",
    "Refusal",
    "RehearsalWarning",
    "Rehearse",
    "ReplayReport",
    "Request",
    "Seen",
    "assign",
    "call",
    "faults",
    "replay",
    "save_conversations",
    "script",
    "transfer",
]
