"""The `blindprobe` command."""

import atexit
import gc
import os
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import App, CycloptsError, MissingArgumentError, Parameter
from cyclopts.config import Dict

from blindprobe import __version__
from blindprobe.errors import BlindprobeError, UsageError
from blindprobe.options.service import CURL_VICTIM

COMMANDS = {
    "audit": "Attack a model or service on a set of images, and report the verdict.",
    "sweep": "Audit the same images under several defences, and compare their effects.",
    "check": "Send a few queries, and show the response format and the applicable attacks.",
    "attacks": "List the attacks: their requirements, parameters and papers.",
    "report": "Rebuild a run's report, also for an unfinished run.",
    "compare": "Compare runs, image by image.",
    "replay": "Test whether a run's adversarial examples transfer to another model.",
    "serve": "Serve a local model on 127.0.0.1, as a mock service for a test audit.",
    "reproduce": "Reproduce a table or figure of the two papers, and compare with the published values.",
}
EXIT_USAGE_ERROR, EXIT_INCOMPLETE = 2, 3

app = App(
    name="blindprobe",
    help="Audit an image classifier with black-box attacks. Use it only on models that you own or may test.",
    version=__version__,
    help_format="plaintext",
    default_parameter=Parameter(negative=()),
    print_error=False,
    exit_on_error=False,
    suppress_keyboard_interrupt=False,
    result_action="return_int_as_exit_code_else_zero",
)
for index, (name, summary) in enumerate(COMMANDS.items()):
    app.command(f"blindprobe.cli.{name}:run_{name}_command", name=name, help=summary, sort_key=index)
app.register_install_completion_command(add_to_startup=False)


@app.meta.default
def _run_command_with_config(
    *arguments: Annotated[str, Parameter(show=False, allow_leading_hyphen=True)],
    config: Annotated[Path | None, Parameter(help="A TOML file of options. The command line overrides it.")] = None,
) -> int:
    settings = {} if config is None else _read_config(config)
    app.config = Dict(settings, use_commands_as_keys=False, source=str(config)) if settings else ()
    try:
        return int(app(arguments))
    except MissingArgumentError:
        if not (any(argument.startswith("--from-curl") for argument in arguments) or "from-curl" in settings):
            raise
    # TARGET was omitted, since the curl command contains the URL.
    return int(app([arguments[0], CURL_VICTIM, *arguments[1:]]))


def _read_config(path: Path) -> dict[str, object]:
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read --config {path}: {error}") from None
    if table_keys := [key for key, value in settings.items() if isinstance(value, dict) or key in COMMANDS]:
        raise UsageError(f"{path}: {table_keys[0]} is not an option; expected top-level keys, not TOML tables")
    # Floats become strings, so that they are validated as on the command line: 1.5 is not rounded for an integer
    # option.
    settings = {key: str(value) if isinstance(value, float) else value for key, value in settings.items()}
    return {key.replace("_", "-"): value for key, value in settings.items()}


def run_cli(arguments: Sequence[str]) -> int:
    """Run the command and return its exit status. Only a failed gate returns 1, so CI can tell it from a crash."""
    try:
        return int(app.meta(arguments))
    except BrokenPipeError:  # the consumer, such as `head`, closed the pipe
        return EXIT_INCOMPLETE
    except (BlindprobeError, CycloptsError, OSError) as error:
        from blindprobe.cli.error_messages import describe_error
        from blindprobe.formatting import to_printable

        print(
            "blindprobe:", "\n".join(map(to_printable, describe_error(error, arguments).splitlines())), file=sys.stderr
        )
        return EXIT_USAGE_ERROR if isinstance(error, UsageError | CycloptsError) else EXIT_INCOMPLETE
    except KeyboardInterrupt:
        print("blindprobe: interrupted", file=sys.stderr)
        return EXIT_INCOMPLETE
    except Exception:
        sys.excepthook(*sys.exc_info())
        return EXIT_INCOMPLETE


def _suppress_stderr() -> None:
    """Redirect stderr to the null device, since native libraries such as Triton report frozen objects as leaks."""
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def main() -> None:
    # `sys.stdout` writes to a duplicate of the descriptor, and the original is redirected to stderr. Output from a
    # model's native code therefore cannot corrupt the output of --json.
    if sys.stdout and sys.stderr:
        buffering = 1 if sys.stdout.line_buffering else -1
        stdout_copy = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering, sys.stdout.encoding, "backslashreplace")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        sys.stdout = stdout_copy
        atexit.register(_suppress_stderr)  # atexit is LIFO, so this runs after the model's handlers
    exit_status = run_cli(sys.argv[1:])
    gc.freeze()  # skips several garbage collections over all of torch's objects at shutdown
    sys.exit(exit_status)
