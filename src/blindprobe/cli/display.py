"""Terminal output before and during an audit."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta

from blindprobe.auditing.progress import RunProgress
from blindprobe.formatting import format_money, to_printable
from blindprobe.report.preamble import format_preamble
from blindprobe.store.row import Status


@contextmanager
def show_progress(progress: RunProgress) -> Iterator[None]:
    print(format_preamble(progress.record), flush=True)
    with _show_progress_bar(progress):
        yield


class SweepProgressDisplay:
    """Prints the threat model for a sweep's first configuration, and only the response schema for later ones."""

    def __init__(self) -> None:
        self._is_first_configuration = True

    def show_configuration(self, heading: str, progress: RunProgress) -> AbstractContextManager[None]:
        print(to_printable(heading), flush=True)
        if self._is_first_configuration:
            self._is_first_configuration = False
            return show_progress(progress)
        print(to_printable(f"  responses    {progress.record.response_description}"), flush=True)
        return _show_progress_bar(progress)


@contextmanager
def _show_progress_bar(progress: RunProgress) -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.text import Text

    def render_progress() -> Group:
        return Group(
            Text(_format_status_line(progress)),
            ProgressBar(progress.total_row_count, progress.finished_row_count, width=60),
        )

    with Live(get_renderable=render_progress, console=Console(stderr=True), refresh_per_second=2, transient=True):
        yield


def _format_status_line(progress: RunProgress) -> str:
    sent_count, price, remaining_seconds = (
        progress.counter.sent_count,
        progress.record.price,
        progress.remaining_seconds,
    )
    parts = [
        f"{progress.finished_row_count:,}/{progress.total_row_count:,} done",
        f"{progress.status_counts[Status.BROKEN]:,} broken",
        f"{sent_count:,} sent",
    ]
    if price is not None:
        parts.append(f"{format_money(sent_count * price / 1000)} spent")
    if progress.white_box_remaining_count:
        parts.append(f"{progress.white_box_remaining_count:,} remaining for the white-box attack")
    elif remaining_seconds is not None:
        parts.append(f"about {timedelta(seconds=round(remaining_seconds))} remaining")
    return ", ".join(parts)
