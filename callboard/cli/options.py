"""Arguments and options that several commands share."""

from typing import Annotated

import typer

TeamArgument = Annotated[
    str, typer.Argument(metavar="TEAM", help="file.py, file.py:name or module:name.", show_default=False)
]
OptionalTeam = Annotated[
    str | None,
    typer.Argument(metavar="[TEAM]", help="file.py[:name] or module:name. Not needed to read a lone store."),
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
ConversationOption = Annotated[
    str | None,
    typer.Option("--conversation", "-c", metavar="ID", help="Continue this conversation, or start it."),
]
