"""Spending caps, and the user's consent before a paid service is queried."""

import sys
from fractions import Fraction

from blindprobe.errors import UsageError
from blindprobe.formatting import format_cost
from blindprobe.options.spending import SpendingOptions
from blindprobe.victims.base import Victim


def compute_query_cap(options: SpendingOptions) -> int | None:
    """Return the largest image count that both `--max-queries` and `--max-cost` allow, or None without a cap."""
    query_caps = [] if options.max_queries is None else [options.max_queries]
    if options.max_cost is not None:
        if not options.price:
            raise UsageError("--max-cost requires a positive --price, the cost of 1,000 images")
        query_caps.append(1000 * Fraction(str(options.max_cost)) // Fraction(str(options.price)))
    return min(query_caps, default=None)


def format_cost_notice(query_count: int, options: SpendingOptions) -> str:
    """Return a sentence with the worst-case image count and cost: `query_count`, or the cap if that is lower."""
    query_cap = compute_query_cap(options)
    is_capped = query_cap is not None and query_cap < query_count
    max_query_count = min(query_count, query_count if query_cap is None else query_cap)
    cost_clause = (
        f", costing {format_cost(max_query_count * options.price / 1000, options.currency)}" if options.price else ""
    )
    return f"At worst this sends {max_query_count:,} images{cost_clause}" + (
        " (the cap)." if is_capped else ", and any retries."
    )


def require_consent(victim: Victim, query_count: int, options: SpendingOptions) -> None:
    """Raise `UsageError` for a paid `victim` unless there is a cap, `--yes`, or confirmation at the terminal."""
    # A loopback address may be a tunnel to a paid service
    can_charge = victim.info.is_paid or (victim.info.is_remote and bool(options.price))
    if not can_charge or options.yes or compute_query_cap(options) is not None:
        return
    warning = f"{victim.info.description} may charge for every image. {format_cost_notice(query_count, options)}"
    if sys.stdin is None or not sys.stdin.isatty():
        raise UsageError(f"{warning} Pass --max-queries, --max-cost with --price, or --yes.")
    print(f"{warning} Continue? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UsageError("the cost was not confirmed, so nothing was sent; confirm it at the prompt or pass --yes")
