"""The `craftline` command gathers the commands of this package's modules, and turns errors into an exit status.

The status is 0 when it is done, 1 if work failed or damage was found, 2 for bad input, and 130 if it was interrupted.
"""

import logging
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import TextIO

import click

from pipeline.cli import artifacts, cluster, data, experiments, playing, publishing, runs
from pipeline.cli.output import Output, show_failed_run
from pipeline.commands.run import RunFailed
from resources.errors import BadInput, CraftlineError, DiskFull, is_disk_full
from resources.runtime.processes import collect_garbage_less_often

_INTERRUPTED_STATUS = 130
_USAGE_FLAGS = ("-h", "--help", "--version")
_CRAFTLINE_PACKAGES = ("pipeline", "assets", "ops", "resources")


def _all_commands() -> list[click.Command]:
    commands = []
    for module in (experiments, runs, cluster, data, artifacts, playing, publishing):
        commands += [value for value in vars(module).values() if isinstance(value, click.Command)]
    return commands


@click.group(
    help="Does a language model make this RL agent better? Start with: craftline run demo",
    commands=_all_commands(),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="craftline")
def craftline() -> None:
    """Hold every command, as click's top-level group."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. Without `arguments`, this process is the command."""
    is_whole_process = arguments is None
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    asks_for_usage = not arguments or any(flag in arguments for flag in _USAGE_FLAGS)

    result_stream = _reserve_stdout() if is_whole_process and not asks_for_usage else sys.stdout
    output = Output(result_stream, as_json="--json" in arguments)
    logging.basicConfig(format="%(levelname)s: %(message)s", handlers=[_craftline_log_handler()])
    collect_garbage_less_often()

    try:
        # Libraries and users' modules print, and stdout is for the result alone.
        with redirect_stdout(sys.stdout if asks_for_usage else sys.stderr):
            return craftline.main(arguments, "craftline", standalone_mode=False, obj=output) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return BadInput.exit_status
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "craftline"
        return output.failure(BadInput(f"{error.format_message()} See `{command} --help`."))
    except click.Abort:
        output.failure(CraftlineError("Interrupted. Run the same command to carry on."))
        return _INTERRUPTED_STATUS
    except RunFailed as error:
        return show_failed_run(output, error)
    except CraftlineError as error:
        return output.failure(error)
    except Exception as error:
        if is_disk_full(error):
            return output.failure(DiskFull())
        if isinstance(error, OSError):
            return output.failure(CraftlineError(f"{error}.", file=error.filename))
        raise


def _reserve_stdout() -> TextIO:
    """Return the only way left to stdout. Native code and child processes that print reach stderr instead.

    This is never undone, since C's buffers are written out as late as the process's exit.
    """
    reserved_descriptor = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return open(reserved_descriptor, "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors, closefd=False)


def _craftline_log_handler() -> logging.Handler:
    """Return a handler that prints Craftline's own log records to stderr, and drops those of libraries."""
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: record.name.partition(".")[0] in _CRAFTLINE_PACKAGES)
    return handler
