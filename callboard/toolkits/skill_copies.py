"""Whether this process is a Ray actor, which is handed a copy of its agent's skills.

It imports the modules of its tools, and so may declare their agents again, on a node without their folders.
"""

from threading import Event

IN_ACTOR = Event()
