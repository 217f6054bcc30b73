"""The files as a session's code last saw them outside a tool."""

from collections.abc import Iterable, Mapping

from callboard.messages.files.values import File


class FilesSeen:
    def __init__(self) -> None:
        self._trees: dict[str, dict[str, File]] = {}
        self.digests: set[str] = set()
        """Of the contents that the log has."""
        self.size = 0
        """Their bytes."""

    def tree(self, workspace: str) -> dict[str, File]:
        return self._trees.setdefault(workspace, {})

    def add_contents(self, contents: Mapping[str, bytes]) -> None:
        self.digests.update(contents)
        self.size += sum(map(len, contents.values()))

    def update(self, workspace: str, files: Iterable[tuple[str, File | None]]) -> None:
        tree = self.tree(workspace)
        for path, file in files:
            if file:
                tree[path] = file
            else:
                tree.pop(path, None)
