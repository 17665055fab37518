"""The command's entry point. Exit status: 0 done or passed, 1 not met or not valid, 2 an error."""

import gc
import io
import signal
import sys
import traceback
from itertools import chain

import click
from pydantic import ValidationError

from certmark.cli import checks, jobs, keys, operating, quotas, signed, stored
from certmark.cli.audit import audit
from certmark.cli.demo import demo
from certmark.cli.flags import refuse_repeats
from certmark.cli.gate import gate
from certmark.errors import CertmarkError, full_package_needed
from certmark_core import __version__
from certmark_core.certificates.envelope import CheckError
from certmark_core.schemas.errors import InputError, invalid_fields

_ERROR, _INTERRUPTED = 2, 130


_TASKS = {
    "Start": "demo inspect",
    "Mark a model": "fingerprint make-triggers embed mark-scores",
    "Certify a model": "certify-fingerprint certify certify-inputs certify-property train-robust",
    "Attack your own marks": "audit attack",
    "Test a suspect": "trace verify-ownership verify-scores",
    "Gate and check": "gate check check-claim public-key revocations revoke recheck",
    "Manage what is stored": "upload-model upload-data upload-property list download cancel delete "
    "usage export-fingerprint import-fingerprint",
    "Run the service": "serve worker keys signing-keys trust quota callback-secret",
}


class _Commands(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """By task, each with the whole first sentence of its own help."""
        groups = {task: names.split() for task, names in _TASKS.items()}
        groups["Other"] = sorted(self.commands.keys() - set(chain(*groups.values())))
        width = max(map(len, self.commands))
        for task, names in groups.items():
            rows = [(n.ljust(width), self.commands[n].get_short_help_str(500)) for n in names]
            if rows:
                with formatter.section(task):
                    formatter.write_dl(rows)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command is not None and not ctx.resilient_parsing:
            refuse_repeats(command, rest, ctx)
        return name, command, rest


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__)
def certmark() -> None:
    """Certify neural networks.

    Commands use the service at CERTMARK_URL, with CERTMARK_API_KEY. Without that URL they run
    one of their own, on the same data folder as `certmark serve`.
    """


certmark.add_command(demo)
certmark.add_command(gate)
certmark.add_command(audit)
for module in (operating, keys, jobs, checks, stored, signed, quotas):
    for command in module.COMMANDS:
        certmark.add_command(command)


def _run() -> int:
    try:
        with full_package_needed():
            return int(certmark.main(prog_name="certmark", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
    except (click.Abort, KeyboardInterrupt):
        return _INTERRUPTED
    except ValidationError as error:
        click.echo(f"Error: {invalid_fields(error.errors())}", err=True)
    except (CertmarkError, CheckError, InputError, OSError, UnicodeDecodeError) as error:
        click.echo(f"Error: {error}", err=True)
    except Exception:
        # Python would exit with 1, which a pipeline reads as a verdict.
        traceback.print_exc()
    return _ERROR


def _hang_up(number: int, _: object) -> None:
    """The shell and the system may each send one, and the second must not stop the cancelling."""
    signal.signal(number, signal.SIG_IGN)
    signal.raise_signal(signal.SIGTERM)


def main() -> None:
    # A pipeline stops a command with SIGTERM. As with Ctrl-C, that should cancel its job.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # So should a closed terminal, except under nohup.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, _hang_up)
    # A pipe's encoding may lack ∞, or a letter of a name, and that must not cost the verdict.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    status = _run()
    gc.freeze()  # Exit without a last collection, which visits every imported object.
    sys.exit(status)
