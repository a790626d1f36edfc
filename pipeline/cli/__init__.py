"""The `craftline` command. Exit status: 0 done, 1 work failed or damage found, 2 bad input, 130 interrupted."""

import logging
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import TextIO

import click

from pipeline.cli import artifacts, cluster, data, experiments, playing, publishing
from pipeline.cli.output import Output
from resources.errors import BadInput, CraftlineError, DiskFull, is_disk_full
from resources.runtime.processes import spare_the_collector

INTERRUPTED = 130
_MODULES = (experiments, cluster, data, artifacts, playing, publishing)


@click.group(
    commands=[own for module in _MODULES for own in vars(module).values() if isinstance(own, click.Command)],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="craftline")
def craftline() -> None:
    """Does a language model make this RL agent better? Start with: craftline run demo"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. Without `arguments`, this process is the command."""
    is_whole_process = arguments is None
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    is_about_usage = not arguments or {"-h", "--help", "--version"} & set(arguments)
    stream = _reserve_stdout() if is_whole_process and not is_about_usage else sys.stdout
    output = Output(stream, as_json="--json" in arguments)
    logging.basicConfig(format="%(levelname)s: %(message)s", handlers=[_warnings_to_stderr()])
    spare_the_collector()
    try:
        # Libraries and users' modules print, and stdout is for the result alone.
        with redirect_stdout(sys.stdout if is_about_usage else sys.stderr):
            return craftline.main(arguments, "craftline", standalone_mode=False, obj=output) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return BadInput.exit_status
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "craftline"
        return output.failure(BadInput(f"{error.format_message()} See `{command} --help`."))
    except click.Abort:
        output.failure(CraftlineError("Interrupted. Run the same command to carry on."))
        return INTERRUPTED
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
    reserved = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return open(reserved, "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors, closefd=False)


def _warnings_to_stderr() -> logging.Handler:
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: record.name.partition(".")[0] in ("pipeline", "assets", "ops", "resources"))
    return handler
