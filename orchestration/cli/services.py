"""`modelyard up` and `modelyard down`."""

import signal
import time
from typing import TYPE_CHECKING, Annotated

import typer

from modelyard.core.home import Home
from orchestration.cli.output import JsonFlag, TerminalReporter, print_json, remark, say
from orchestration.connection.opening import open_yard

if TYPE_CHECKING:
    from modelyard.installation.yard import Yard
    from orchestration.services import Services

commands = typer.Typer()


@commands.command()
def up(
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Return, and leave them running.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Start the Dagster UI, the daemon and the gateway, and every deployed model that is not running."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    services = bring_up(open_yard())
    addresses = {name: services.address(name) for name in ("ui", "gateway")}
    if as_json:
        print_json(addresses)
    else:
        say("\n".join(f"{name:8} {address}" for name, address in addresses.items()))
    if detach:
        remark("`modelyard down` stops them.")
        return
    remark("Ctrl-C stops these, and leaves the endpoints running. `modelyard down` stops everything.")
    try:
        while services.keep_running():
            time.sleep(1)
    except KeyboardInterrupt:
        services.stop(keep_endpoints=True)


@commands.command()
def down(
    keep_endpoints: Annotated[bool, typer.Option("--keep-endpoints", help="As for an upgrade.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Stop what `up` started, the local endpoints and the SSH tunnels. No status changes."""
    from orchestration.services import shut_down

    building = shut_down(Home.default(), TerminalReporter(), keep_endpoints=keep_endpoints)
    if as_json:
        print_json({"still_running": building})
        return
    say(
        "Stopped. The endpoints keep running."
        if keep_endpoints
        else "Stopped. `modelyard up` brings everything back."
    )
    if building:
        say(f"Still being built: {', '.join(building)}. `modelyard cancel ID` stops one.")


def bring_up(yard: "Yard") -> "Services":
    from modelyard.control.changes import apply_all
    from modelyard.control.reconcile import reconcile
    from orchestration.services import Services

    remark("Starting the Dagster UI, the daemon and the gateway...")
    services = Services(yard)
    apply_all(reconcile(yard), TerminalReporter())
    services.start()
    return services
