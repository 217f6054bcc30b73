"""The requests about files. A tool's come from its agent, in the same way as an application's."""

import time
from collections.abc import Awaitable
from itertools import takewhile

from callboard.journal.base import Journal
from callboard.journal.writes import BlobRow
from callboard.messages import requests as q
from callboard.messages.errors import Conflict, ConversationClosed, InvalidInput
from callboard.messages.files.values import Access, Listing, reference_of
from callboard.supervisor.requests.table import Call, handles
from callboard.supervisor.routing import file_writes


@handles(q.GetFileAccess)
def access(call: Call, _: object) -> q.FileAccess:
    state = call.state
    session = state.sessions.get(state.control or "")
    return q.FileAccess(
        member=state.control,
        access=session.files if session else Access(),
        owner=state.owner if state.exists else call.whose.owner,
        tenant=state.tenant if state.exists else call.whose.tenant,
        trees=tuple(key for key, tree in state.files.trees.items() if tree.files),
    )


@handles(q.ListFiles)
def listing(call: Call, wanted: q.ListFiles) -> Listing:
    if not (tree := call.state.files.trees.get(wanted.tree)):
        return Listing()
    version, files = next(reversed(tree.writes)), tree.files
    if wanted.path is not None:
        return Listing(files={wanted.path: files[wanted.path]} if wanted.path in files else {})
    if not (known := tree.writes.get(wanted.since or "")):
        return Listing.model_construct(version=version, files=dict(files))
    changed = list(takewhile(lambda path: tree.changed[path] > known, reversed(tree.changed)))
    return Listing(
        version=version,
        files={path: files[path] for path in changed if path in files},
        removed=tuple(path for path in changed if path not in files),
    )


@handles(q.GetContents)
def contents(call: Call, wanted: q.GetContents) -> Awaitable[dict[str, bytes]]:
    # Only what the conversation in memory has, since its owner was checked against that.
    digests = [digest for digest in wanted.digests if digest in call.state.files.contents]
    return call.cache.read(Journal.contents, call.conversation, digests, wanted.part, is_quick=True)


@handles(q.PutContents, "writing")
def upload(call: Call, request: q.PutContents) -> None:
    _execute(call, request)
    for digest, part, data in request.parts:
        call.cache.write(BlobRow(call.conversation, reference_of(digest), part, data))


@handles(q.WriteFiles, "writing")
def write(call: Call, request: q.WriteFiles) -> bool:
    try:
        _execute(call, request)
    except (Conflict, ConversationClosed, InvalidInput):  # Its uploads are of no more use.
        _execute(call, q.WriteFiles(write=request.write.model_copy(update={"changes": ()})))
        raise
    return call.state.files.stands(request.write)


def _execute(call: Call, request: q.PutContents | q.WriteFiles) -> None:
    if call.store.supervisor:
        call.execute(request)
        return
    for record in file_writes.while_stopped(call.state, request, time.time(), call.whose):
        call.cache.record(call.cached, record)
