"""The ``bayesgauss`` command: arguments in, an exit status out."""

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from bayesgauss.cli.arguments import parse_arguments


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Each user error is reported in one line."""
    arguments = parse_arguments(argv)
    try:
        module_name = "select" if arguments.command == "select" else "commands"
        commands = import_module(f"bayesgauss.cli.{module_name}")  # slow, and --help needs none

        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _print_message("warning", message)
            getattr(commands, f"run_{arguments.command}")(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The pipe is closed, as by `head`. Redirect stdout, which Python flushes again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        _print_message("error", f"{error.filename}: {error.strerror}." if error.filename else error)
        return 1
    except (ValueError, MemoryError) as error:
        for message in (str(error) or "Out of memory.", *getattr(error, "__notes__", ())):
            _print_message("error", message)
        return 1
    return 0


def _print_message(severity: str, message: object) -> None:
    print(f"bayesgauss: {severity}:", *str(message).splitlines(), file=sys.stderr)
