"""Files as the journal knows them. A tree maps paths to digests, and each content is stored once."""

import hashlib
from typing import Literal, NamedTuple

from callboard.messages.values import Value

Grant = Literal["none", "read", "write"]
Scope = Literal["conversation", "owner"]

DEFAULT_WORKSPACE = "files"
WORKSPACE_BYTES = 256 * 2**20
FILE_BYTES = 100 * 2**20
FILES = 20_000
PART = 1 << 19
MEMORY = "callboard:memory:"
"""An owner's files are those of an unlisted conversation, whose id starts with this."""
ABSENT = ""
"""In place of the digest of a file that does not exist."""


class File(NamedTuple):
    """An empty folder is one of these too, under a path that ends with a slash."""

    digest: str
    size: int
    is_executable: bool = False
    changed_at: float = 0

    @classmethod
    def of(cls, content: bytes, is_executable: bool = False) -> "File":
        return cls(hashlib.sha256(content).hexdigest(), len(content), is_executable)

    @property
    def parts(self) -> range:
        return range(-(-self.size // PART))


def reference_of(digest: str) -> str:
    """Under which the journal keeps a content among the conversation's blobs."""
    return f"file:{digest}"


class FileChange(NamedTuple):
    path: str
    file: File | None
    expected: str | None = None
    """The digest that the writer read. If the file has another by now, nothing is written."""


class WorkspaceTerms(Value):
    name: str = DEFAULT_WORKSPACE
    scope: Scope = "conversation"
    max_bytes: int = WORKSPACE_BYTES


class Access(Value):
    """Whose files a session works on. By default those with which the conversation began."""

    space: str = ""
    """The session that got files of its own."""
    member: str = ""
    """That session's agent. It has the same memory of its own in each of an owner's conversations."""
    can_write: bool = True


class Location(Value):
    """Where one workspace's files are."""

    conversation: str
    owner: str | None = None
    tenant: str | None = None
    space: str
    workspace: WorkspaceTerms

    @property
    def tree(self) -> str:
        return f"{self.workspace.name} {self.space}"


def memory_of(owner: str, tenant: str | None = None) -> str:
    """Two tenants may each have an owner of this name. No name holds a line break."""
    return MEMORY + hashlib.sha256((f"{tenant}\n{owner}" if tenant else owner).encode()).hexdigest()


class FileWrite(Value):
    """Changes that take effect together and once. Their contents were uploaded under the same id."""

    id: str
    location: Location
    changes: tuple[FileChange, ...]


class Listing(Value):
    version: str | None = None
    """The id of the newest write."""
    files: dict[str, File] = {}  # noqa: RUF012
    removed: tuple[str, ...] | None = None
    """Set if this has only what changed since the version that was asked for."""
