"""Which of the stores in a folder or a database, or of the deployments on a cluster, is a team's own.

A team with a name has the one of that name. One without is known again by where it is declared, and after
a move by its members. Where two readings are possible, it is refused: a guess could lose or leak a store.
"""

import hashlib
import os
import re
import socket
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Self

from callboard.messages.errors import StoreError
from callboard.messages.values import Value, new_id
from callboard.team.agent import Agent
from callboard.team.origin import MODULE, Origin, is_library
from callboard.team.team import Team

_PROCESS = new_id("process")


class Claim(Value):
    """A team as it was when it last used the store or the deployment of this `name`."""

    name: str
    is_named: bool
    origin: Origin
    members: tuple[str, ...]
    gist: str
    """A digest of what the members are told and given, in any order."""
    edition: str
    """A digest of the files that declare them."""
    host: str
    process: str
    is_inherited: bool = False
    """It is older than claims, so other teams may have used it too."""

    @classmethod
    def of(cls, team: Team) -> Self:
        members = [team.agents[name] for name in sorted(team.agents)]
        gist = [
            (one.name, one.description, [tool.name for tool in one.tools], _text(one.instructions))
            for one in members
        ]
        return cls(
            name=team.name,
            is_named=team._is_named,
            origin=team._origin,
            members=tuple(one.name for one in members),
            gist=_digest(ascii(gist).encode()),
            edition=_digest(_source(team)),
            host=socket.gethostname(),
            process=_PROCESS,
        )


@dataclass(frozen=True)
class Shelf:
    """The stores or the deployments that are in one place."""

    kind: str
    """What each is, for messages."""
    keys: Collection[str]
    key_of: Callable[[str], str]
    """The key for a team's name."""
    claims: Sequence[Claim]
    agents_in: Callable[[str], Collection[str]]
    """By key, and asked only of those that have no claim."""
    to_start_anew: Callable[[str], str]
    is_shared: bool
    """Whether programs in other folders and on other machines use it too."""

    def has(self, name: str) -> bool:
        return self.key_of(name) in self.keys

    def claims_on(self, key: str) -> list[Claim]:
        return [claim for claim in self.claims if self.key_of(claim.name) == key]


def identify(team: Team, shelf: Shelf) -> tuple[Claim, list[Claim]]:
    """The team's claim, and all the shelf's claims as they are once it has been made."""
    search = _Search(team, shelf)
    me, found = search.me, search.named() if team._is_named else search.unnamed()
    name = found.name if isinstance(found, Claim) else found
    others = shelf.claims_on(shelf.key_of(name))
    is_inherited = any(one.is_inherited for one in others) if others else shelf.has(name)
    mine = me.model_copy(update={"name": name, "is_inherited": is_inherited})
    outdated = [one for one in others if one.origin.holder == me.origin.holder or search.has_left(one)]
    return mine, [*(claim for claim in shelf.claims if claim not in outdated), mine]


class _Search:
    def __init__(self, team: Team, shelf: Shelf) -> None:
        self.me = Claim.of(team)
        self._team, self._shelf = team, shelf
        self._members = set(team.agents)
        self._here = [claim for claim in shelf.claims if claim.origin.holder == self.me.origin.holder]

    def named(self) -> str:
        me, shelf = self.me, self._shelf
        claims = shelf.claims_on(shelf.key_of(me.name))
        if claims and shelf.has(me.name) and all(map(self._is_anothers, claims)):
            raise StoreError(
                f"The {shelf.kind} {claims[0].name!r} belongs to the team of {', '.join(claims[0].members)}. "
                "Give this team another name. To share it, give both teams that name."
            )
        for claim in () if claims or shelf.has(me.name) else self._here:
            was_renamed = not (claim.is_named and self._still_written([claim.name]))
            if claim.members == me.members and claim.edition != me.edition and was_renamed:
                self._refuse(claim.name, shelf.to_start_anew(me.name))
        return me.name

    def _is_anothers(self, claim: Claim) -> bool:
        """For a team with a name, which only an accident lets meet a team that was not given the same."""
        if claim.is_named:
            return claim.name != self.me.name
        is_elsewhere = claim not in self._here and not self.has_left(claim)
        return is_elsewhere and not claim.is_inherited and claim.members != self.me.members

    def unnamed(self) -> Claim | str:
        return self._edited() or self._moved() or self._inherited() or self._unused_name()

    def _edited(self) -> Claim | None:
        """Among those declared in the same place. A loop or a function may declare several there."""
        me = self.me
        if same := [claim for claim in self._here if claim.members == me.members]:
            return same[-1]
        earlier = [claim for claim in self._here if not self._is_sibling(claim)]
        for claim in earlier:
            theirs = set(claim.members)
            is_edit = claim.edition != me.edition and (claim.host == me.host or not self._shelf.is_shared)
            if len(earlier) == 1 and (is_edit or theirs < self._members or theirs > self._members):
                return claim
            self._refuse(claim.name)
        return None

    def _is_sibling(self, claim: Claim) -> bool:
        """Whether the same code makes that team as well as this one."""
        is_same_code = claim.edition == self.me.edition
        if self._members.isdisjoint(claim.members):
            return is_same_code or self._still_written(claim.members)
        return is_same_code and claim.process == _PROCESS and bool(claim.origin.holder.file)

    def _moved(self) -> Claim | None:
        me, uncertain = self.me, []
        for claim in self._shelf.claims:
            if claim in self._here or not self._shelf.has(claim.name):
                continue
            is_alike, is_same_file = claim.members == me.members, self._is_in_same_file(claim)
            if self.has_left(claim):
                if claim.gist == me.gist or (is_alike and is_same_file):
                    return claim
                is_gone = is_same_file and not self._still_written(claim.members)
                uncertain += [claim] * (is_gone or not self._members.isdisjoint(claim.members))
            elif self._has_same_source(claim):
                if claim.gist == me.gist:
                    return claim
                uncertain += [claim] * (is_alike and not is_same_file)
        for claim in uncertain:
            self._refuse(claim.name)
        return None

    def has_left(self, claim: Claim) -> bool:
        """Whether that team can no longer be found where it was declared."""
        holder = claim.origin.holder
        if not holder.file:
            return False
        # Without a variable, only an edit of this very file is a sign.
        is_edited = self._is_in_same_file(claim) and claim.edition != self.me.edition
        return holder.is_gone() or (not holder.variable and is_edited)

    def _is_in_same_file(self, claim: Claim) -> bool:
        return claim.origin.holder.file == self.me.origin.holder.file

    def _has_same_source(self, claim: Claim) -> bool:
        """As when two scripts call one function for their team, or two checkouts use one database."""
        theirs, mine = claim.origin, self.me.origin
        if self._is_in_same_file(claim):
            if theirs.holder.scope == mine.holder.scope:
                return False
        elif self._shelf.is_shared and Path(theirs.holder.file).name == Path(mine.holder.file).name:
            return True
        return theirs.maker == mine.maker and mine.maker.scope != MODULE

    def _inherited(self) -> str | None:
        """Before there were claims, each had the name of its team's first agent."""
        shelf, first = self._shelf, self.me.name
        claims = shelf.claims_on(shelf.key_of(first))
        if shelf.has(first) and not claims:
            return first
        if any(claim.is_inherited and not claim.is_named for claim in claims):
            self._refuse(first)
        for key in sorted(key for key in shelf.keys if not shelf.claims_on(key)):
            agents = shelf.agents_in(key)
            names = [name for name in (*agents, *self._members) if shelf.key_of(name) == key]
            if names and not self._members.isdisjoint((*agents, *names)):
                self._refuse(names[0])
        return None

    def _unused_name(self) -> str:
        first, shelf = self.me.name, self._shelf
        stem = Path(self.me.origin.holder.file).stem
        # Short enough that PostgreSQL, which cuts a schema's name, keeps the number.
        other = re.sub(r"[^A-Za-z0-9_-]+", "_", f"{stem}-{first}").strip("_-")[:40] or "team"
        names = chain((first, other), (f"{other}-{number}" for number in count(2)))
        return next(name for name in names if not (shelf.has(name) or shelf.claims_on(shelf.key_of(name))))

    def _still_written(self, names: Sequence[str]) -> bool:
        source = _source(self._team).decode(errors="replace")
        return all(re.search(rf"""["']{re.escape(name)}["']""", source) for name in names)

    def _refuse(self, name: str, otherwise: str = "give this team a name of its own") -> None:
        if self._shelf.has(name):
            raise StoreError(
                f"The {self._shelf.kind} {name!r} may be this team's, from before an edit or a move, or "
                f"another team's. To go on with it, write Team(..., name={name!r}). "
                f"To start without its conversations, {otherwise}."
            )


def _text(instructions: object) -> str:
    return instructions if isinstance(instructions, str) else getattr(instructions, "__qualname__", "")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _source(team: Team) -> bytes:
    """The files that declare the team, and the imported ones that hold its members."""
    files = {team._origin.maker.file, team._origin.holder.file}
    for name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        file = names.get("__file__")
        if name == "__main__" or not isinstance(file, str) or is_library(file):
            continue
        if any(issubclass(type(one), Agent) and one.name in team.agents for one in list(names.values())):
            files.add(os.path.realpath(file))
    source = b""
    for file in sorted(files):
        with suppress(OSError):
            source += Path(file).read_bytes()
    return source
