"""A conversation's files, and the part of `apply` that changes them.

A content is kept while a file has it, while a write that is under way holds it, and for good if a file had it
when a turn ended, since a fork may begin there.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from callboard.journal import records as r
from callboard.messages.files.paths import folders_of
from callboard.messages.files.values import Access, File, FileWrite, Grant

_UPLOAD_SECONDS = 86_400


@dataclass(slots=True)
class Tree:
    space: str
    files: dict[str, File] = field(default_factory=dict)
    size: int = 0
    folders: dict[str, int] = field(default_factory=dict)
    """How many paths are below each."""
    writes: dict[str, int] = field(default_factory=dict)
    """The number of each, by its id."""
    changed: dict[str, int] = field(default_factory=dict)
    """For every path that it has had: the number of its last write, oldest first."""


@dataclass(slots=True)
class Content:
    size: int = 0
    uses: int = 0
    """By files and by writes under way."""


@dataclass(slots=True)
class Upload:
    began: float
    job: str | None
    digests: set[str] = field(default_factory=set)

    @property
    def expires_at(self) -> float:
        """Then it is removed, as its write will never come."""
        return self.began + _UPLOAD_SECONDS


@dataclass(slots=True)
class FileState:
    trees: dict[str, Tree] = field(default_factory=dict)
    contents: dict[str, Content] = field(default_factory=dict)
    unpinned: set[str] = field(default_factory=set)
    """The contents that no file has had at the end of a turn."""
    uploads: dict[str, Upload] = field(default_factory=dict)
    """For each write under way."""
    given_up: set[str] = field(default_factory=set)
    """The writes that must not stand, should a late request for one still come."""
    unused: set[str] = field(default_factory=set)
    """The contents that are to be removed."""
    own: dict[str, Access] = field(default_factory=dict)
    """What a member has behind a filter. For the first to hand off, that is the conversation's files."""
    renewals: int = 0
    """How often a member's own files were replaced by empty ones."""
    handed_on: list[tuple[str, Access]] = field(default_factory=list)
    """The members that have handed off and not had control since, each with what it had."""

    def uploaded(self, record: r.ContentsUploaded, now: float) -> None:
        held = self.uploads.setdefault(record.write, Upload(now, record.job)).digests
        for digest in set(record.digests) - held:
            held.add(digest)
            self._use(digest)

    def write(self, record: r.FilesWritten, now: float) -> None:
        if record.changes:
            tree = self.trees.setdefault(record.tree, Tree(record.tree.partition(" ")[2]))
            number = tree.writes[record.write] = len(tree.writes) + 1
            for path, file in record.changes:
                self._set(tree, path, file._replace(changed_at=now) if file else None)
                tree.changed.pop(path, None)
                tree.changed[path] = number
        else:
            self.given_up.add(record.write)
        if upload := self.uploads.pop(record.write, None):
            self._release(upload.digests)

    def stands(self, write: FileWrite) -> bool:
        tree = self.trees.get(write.location.tree)
        return bool(tree and write.id in tree.writes)

    def _set(self, tree: Tree, path: str, file: File | None) -> None:
        if file:
            self._use(file.digest).size = file.size
        if old := tree.files.pop(path, None):
            self._release([old.digest])
        if file:
            tree.files[path] = file
        tree.size += (file.size if file else 0) - (old.size if old else 0)
        for folder in folders_of(path) if bool(file) != bool(old) else ():
            if count := tree.folders.pop(folder, 0) + (1 if file else -1):
                tree.folders[folder] = count

    def _use(self, digest: str) -> Content:
        if digest not in self.contents:
            self.contents[digest] = Content()
            self.unpinned.add(digest)
        self.unused.discard(digest)
        self.contents[digest].uses += 1
        return self.contents[digest]

    def _release(self, digests: Iterable[str]) -> None:
        for digest in digests:
            self.contents[digest].uses -= 1
            if not self.contents[digest].uses and digest in self.unpinned:
                self.unused.add(digest)

    def remove(self, digests: Iterable[str]) -> None:
        for digest in digests:
            del self.contents[digest]
            self.unpinned.discard(digest)
            self.unused.discard(digest)

    def pin(self) -> None:
        """A turn ends."""
        uploads = [upload.digests for upload in self.uploads.values()]
        self.unpinned = {
            digest
            for digest in self.unpinned
            if self.contents[digest].uses <= sum(digest in one for one in uploads)
        }

    def after_fork(self) -> None:
        """The copy has only what was pinned."""
        self.uploads, uploads = {}, self.uploads
        for upload in uploads.values():
            self._release(upload.digests)
        self.remove(list(self.unused))

    def drop_space(self, space: str) -> None:
        for key in [key for key, tree in self.trees.items() if tree.space == space]:
            self._release(file.digest for file in self.trees.pop(key).files.values())

    def hand_off(self, sender: str, had: Access, recipient: str, grant: Grant) -> Access:
        """What the recipient gets. One that has control back gets back what it had."""
        self.own = self.own or {sender: Access()}
        self.handed_on.append((sender, had))
        passed = had
        for number, (member, earlier) in enumerate(self.handed_on):
            if member == recipient:
                self.handed_on = self.handed_on[:number]
                # What a filter hides cannot be in files that the sender could not change.
                if grant == "none" and not _can_change(had, earlier):
                    return earlier
                passed = earlier
                break
        own = self.own.get(recipient) or Access(space=recipient, member=recipient)
        if grant == "none" and _can_change(had, own):
            own = self._renew(recipient)
        return granted(passed, grant, own)

    def _renew(self, member: str) -> Access:
        """It had passed its own files on. Its first had no name, and later ones get a number."""
        self.renewals += 1
        name = f"{member!r} {self.renewals}" if self.own.get(member) != Access() else member
        self.own[member] = Access(space=name, member=name)
        return self.own[member]


def _can_change(holder: Access, files: Access) -> bool:
    return holder.can_write and holder.space == files.space


def granted(had: Access, grant: Grant, own: Access) -> Access:
    """Nobody can pass on more than they have."""
    if grant == "none":
        return own
    return had if grant == "write" else had.model_copy(update={"can_write": False})
