"""`bytebudget run`: an agent, behind a proxy of its own."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from bytebudget._config.settings import show_size
from bytebudget.cli.proxying import DEFAULTS, Guarding
from bytebudget.console import needs_extra
from bytebudget.console.display import plural, printable
from bytebudget.errors import SettingsError
from bytebudget.events import Event
from bytebudget.proxy import create_app
from bytebudget.proxy.agents import Launch

if TYPE_CHECKING:
    from bytebudget.proxy.guarding import Tally

_FROM_THE_TERMINAL = ("SIGINT", "SIGQUIT")
"""The agent gets these itself."""
_PASSED_ON = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def run(
    *command: Annotated[str, Parameter(help="The agent and its arguments, after --.")],
    upstream: str | None = None,
    guarding: Guarding = DEFAULTS,
) -> None:
    """Run an agent with its model calls guarded. No file of the agent's is changed.

    Example: bytebudget run -- codex

    Args:
        upstream: The provider's base URL, if not the one in the environment or the provider's own.
    """
    with needs_extra("proxy"):
        from bytebudget.proxy.server import in_thread

    if not command:
        raise SettingsError("name the agent to run, as in: bytebudget run -- codex")
    launch, unguarded = Launch(list(command), os.environ, upstream), list[str]()

    def note(event: Event) -> None:
        if event.reason in ("unguarded", "unreadable"):
            unguarded.append(event.message)

    app = create_app(launch.upstreams, on_event=note, **guarding.options())
    with in_thread(app) as url:
        status = _wait_for(launch.command(url), launch.environment(url))
    print(printable(" ".join(["bytebudget:", _report(app.tally), *unguarded[:1]])), file=sys.stderr)
    sys.exit(status)


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    """Its exit status, as a shell would give it.

    With no terminal it gets a process group of its own, so that each signal reaches it just once,
    whether that was sent to this process or to this group.
    """
    group = None if _has_terminal() else 0
    try:
        agent = subprocess.Popen(command, env=environment, close_fds=False, process_group=group)
    except OSError as error:
        print(printable(f"bytebudget: {command[0]}: {error.strerror}"), file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)

    def pass_on(number: int, _: object) -> None:
        with suppress(ProcessLookupError):
            (os.kill if group is None else os.killpg)(agent.pid, number)

    for name in filter(partial(hasattr, signal), _FROM_THE_TERMINAL + _PASSED_ON):
        is_ignored = group is None and name in _FROM_THE_TERMINAL
        signal.signal(getattr(signal, name), signal.SIG_IGN if is_ignored else pass_on)
    status = agent.wait()
    return status if status >= 0 else 128 - status


def _has_terminal() -> bool:
    with suppress(OSError), open("/dev/tty"):
        return True
    return sys.platform == "win32"


def _report(tally: "Tally") -> str:
    if not tally.calls:
        return "no model call came through. The agent may have a base URL of its own."
    calls = plural(tally.calls, "model call")
    if not tally.edited:
        return f"{calls}, all unchanged. The largest was {show_size(tally.largest)}."
    sent, taken = show_size(tally.largest), show_size(tally.largest_accepted)
    return (
        f"{calls}, {tally.edited:,} made smaller. "
        f"The agent sent up to {sent}, and the provider took up to {taken}."
    )
