"""The list of commands, and the one place where errors become messages and exit codes."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Annotated

import typer

import bbda
from bbda_cli import configuration, display
from bbda_cli.commands import (
    adapt,
    cache,
    demo,
    doctor,
    embed,
    evaluate,
    export,
    label,
    predict,
    query,
    report,
    review,
    serve,
    shrink,
    train_source,
)
from bbda_cli.help_pages import CommandList

EXIT_INTERRUPTED = 130
_RESUMABLE_COMMANDS = ("adapt", "train-source", "query", "embed", "shrink", "label")

app = typer.Typer(
    cls=CommandList, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
app.add_typer(adapt.app, name="adapt")
app.command("label")(label.label)
app.command("eval")(evaluate.evaluate)
app.command("predict")(predict.predict)
app.command("demo")(demo.demo)
app.command("query")(query.query)
app.command("review")(review.review)
app.command("report")(report.report)
app.command("shrink")(shrink.shrink)
app.command("export")(export.export)
app.command("serve")(serve.serve)
app.command("train-source")(train_source.train_source)
app.command("embed")(embed.embed)
app.command("cache")(cache.cache)
app.command("doctor")(doctor.doctor)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"bbda {bbda.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Turn unlabelled images and a classifier that you can only call into your own model."""
    configuration.add_environment_variables(context.command)
    context.default_map = configuration.read_defaults(context.command)


def run(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code."""
    command = next(iter(sys.argv[1:] if arguments is None else arguments), "")
    try:
        with _interrupts_kept_plain(), display.reporting():
            typer.main.get_command(app).main(arguments, prog_name="bbda")
    except SystemExit as finished:
        return (
            _interrupted(command) if finished.code == EXIT_INTERRUPTED else int(finished.code or 0)
        )
    except KeyboardInterrupt:
        return _interrupted(command)
    except bbda.BbdaError as error:
        return _fail(str(error), error.exit_code)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return _fail(f"{place}{error.strerror or error}. Fix that and repeat the command.")
    return 0


@contextmanager
def _interrupts_kept_plain() -> Iterator[None]:
    """Treat any error after Ctrl-C as the interrupt: libraries turn it into errors of their own."""
    pressed = False

    def interrupt(*_: object) -> None:
        nonlocal pressed
        pressed = True
        raise KeyboardInterrupt

    previous = signal.getsignal(signal.SIGINT)
    if previous is signal.default_int_handler:  # a background job is meant to ignore Ctrl-C
        signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except BaseException as error:  # a panic in a Rust library is no `Exception`
        succeeded = isinstance(error, SystemExit) and not error.code  # Typer always exits
        if pressed and not succeeded:
            raise KeyboardInterrupt from error
        raise
    finally:
        signal.signal(signal.SIGINT, previous)


def _interrupted(command: str) -> int:
    advice = " The same command goes on from the work that is saved."
    display.stderr.print("Interrupted." + (advice if command in _RESUMABLE_COMMANDS else ""))
    return EXIT_INTERRUPTED


def _fail(message: str, exit_code: int = bbda.BbdaError.exit_code) -> int:
    display.stderr.print(f"Error: {message}", style="red")
    return exit_code


def main() -> None:
    # Importing torch makes many objects that live to the end. Searching them for cycles, on the
    # way and again at exit, costs half a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Redirected output is otherwise in the system's code page, which lacks most scripts.
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    exit_code = run()
    if exit_code == 0 and sys.argv[1:2] == ["predict"]:
        # Taking torch apart is a tenth of a short `predict`. Its files are closed by now and,
        # unlike a command that asks a source, it has run none of the user's code.
        with suppress(OSError):  # the usual exit reports a closed pipe or a full disk
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)
    sys.exit(exit_code)
