"""Arguments and options that several commands share."""

import re
import time
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from callboard.messages.errors import InvalidInput


class WrongUsage(InvalidInput):
    """Arguments are missing, or do not go together."""


class StrictCommand(TyperCommand):
    """Refuses a second value for an option that takes one. Typer would silently keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for one in given:
            if isinstance(one, TyperOption) and not (one.multiple or one.is_flag) and given.count(one) > 1:
                raise WrongUsage(f"Give {one.opts[0]} only once.")
        return super().parse_args(ctx, args)


TeamArgument = Annotated[
    str, typer.Argument(metavar="TEAM", help="file.py[:name] or module[:name].", show_default=False)
]
OptionalTeam = Annotated[
    str | None,
    typer.Argument(
        metavar="[TEAM]", help="file.py[:name] or module[:name]. Not needed to read a lone store."
    ),
]
StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="STORE",
        help="A SQLite file or a postgresql:// URL. By default, a file under .callboard/.",
    ),
]
AddressOption = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="ADDRESS",
        help="A Ray cluster to join, or 'inline' for this process. By default, an embedded Ray.",
    ),
]
LocalOption = Annotated[
    bool, typer.Option("--local", help="Give every agent a small model that runs on this machine.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
VerboseOption = Annotated[bool, typer.Option("--verbose", "-v", help="Print each step of each worker.")]
ConversationOption = Annotated[
    str | None,
    typer.Option("--conversation", "-c", metavar="ID", help="Continue this conversation, or start it."),
]
ByOption = Annotated[str | None, typer.Option(metavar="NAME", help="Who answers, for the record.")]
DeployedOption = Annotated[
    str | None,
    typer.Option(
        "--deployed", metavar="NAME", help="In place of TEAM: a team that is deployed at --address."
    ),
]
ShardsOption = Annotated[
    int, typer.Option("--shards", min=1, metavar="N", help="How many supervisors share the conversations.")
]
PassEnvOption = Annotated[
    list[str] | None,
    typer.Option("--pass-env", metavar="NAME", help="Give a cluster's actors this variable. Repeatable."),
]
ShipOption = Annotated[
    list[str] | None,
    typer.Option("--ship", metavar="PATH", help="Send this file or folder along with the code. Repeatable."),
]
TenantOption = Annotated[str | None, typer.Option(metavar="NAME", help="Keep to this tenant.")]
SinceOption = Annotated[
    str | None,
    typer.Option(metavar="AGE", help="Only those that have changed within so long, such as 30m or 2d."),
]
ErrorOption = Annotated[
    str | None,
    typer.Option(metavar="CODE", help="Only those that failed with this code, such as unavailable."),
]
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}
PortOption = Annotated[
    int,
    typer.Option("--port", min=0, max=65535, metavar="N", help="The port to listen on. 0 takes a free one."),
]


def check_deployed(deployed: str | None, *own: object) -> None:
    """`own` are the arguments that only make sense for a team that this process runs."""
    if deployed and any(own):
        raise WrongUsage(
            "A deployed team has its own code, files, variables, store, shards and models. "
            "Leave those arguments out."
        )


def seconds_in(option: str, age: str) -> float:
    if not (found := re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([smhdw]?)", age.strip().lower())):
        raise WrongUsage(f"{option} is a number with s, m, h, d or w after it, such as 90d, not {age!r}.")
    return float(found[1]) * _SECONDS[found[2]]


def those_given(**options: Any) -> dict[str, Any]:
    """Where the runtime refuses None, since a missing name must not stand for everyone."""
    return {name: value for name, value in options.items() if value is not None}


def failure_filter(since: str | None, error: str | None, tenant: str | None) -> dict[str, Any]:
    start = None if since is None else time.time() - seconds_in("--since", since)
    return those_given(since=start, error=error, tenant=tenant)
