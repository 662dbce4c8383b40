"""Extend a stored run to a higher `--budget` or `--limit`.

Successes are kept. A search that exhausted its budget restarts and plans with its old budget, so it repeats the same
queries, which a service's journal replays. It plans with the new budget only beyond the old one.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from blindprobe.auditing.context import RunContext
from blindprobe.engine.accounting import PROBE_BUDGET, compute_max_query_count
from blindprobe.engine.victim_properties import VictimProperties
from blindprobe.errors import UsageError
from blindprobe.store import metadata
from blindprobe.store.reason_code import Reason, ReasonCode
from blindprobe.store.row import Row, Status, is_failed_search
from blindprobe.store.run_store import RunStore

_UNSUCCESSFUL_STATUSES = (Status.HELD, Status.UNSTABLE, Status.ABSTAINED, Status.GAVE_UP)
_BUDGET_RAISED_REASON = Reason(
    ReasonCode.SEARCH_PENDING, "the budget was raised, and this search has not been continued yet"
)


def has_higher_budget(stored_settings: Mapping[str, Any], new_settings: Mapping[str, Any]) -> bool:
    return bool(new_settings["--budget"] > stored_settings["--budget"])


def is_limit_raised(stored_settings: Mapping[str, Any], new_settings: Mapping[str, Any]) -> bool:
    old_limit, new_limit = stored_settings["--limit"], new_settings["--limit"]
    return old_limit is not None and (new_limit is None or new_limit > old_limit)


def revert_increased_settings(stored_settings: Mapping[str, Any], new_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `new_settings`, with the stored value of `--budget` and `--limit` wherever those have been raised."""
    settings = dict(new_settings)
    if has_higher_budget(stored_settings, new_settings):
        settings["--budget"] = stored_settings["--budget"]
    if is_limit_raised(stored_settings, new_settings):
        settings["--limit"] = stored_settings["--limit"]
    return settings


def check_cap_covers_extension(context: RunContext, settings: Mapping[str, Any]) -> None:
    """Raise `UsageError` if a higher budget would reopen more searches than the cap can finish."""
    store, threat = context.store, context.plan.threat
    if context.counter.cap is None or not has_higher_budget(store.get_metadata(metadata.SETTINGS), settings):
        return
    rows = list(filter(_should_reopen_row, store.load_rows()))
    queries_per_row = compute_max_query_count(
        1,
        threat.budget,
        uses_initial_image=threat.goal.is_targeted,
        is_stochastic=VictimProperties.from_store(store).is_stochastic,
    )
    journaled_query_count = sum(row.queries for row in rows) if context.victim.info.is_remote else 0
    required_query_count = len(rows) * queries_per_row - journaled_query_count + PROBE_BUDGET
    if rows and required_query_count > context.counter.remaining_query_count:
        raise UsageError(
            f"--budget {threat.budget} continues {len(rows):,} finished searches, which may take "
            f"{required_query_count:,} queries, but the cap leaves "
            f"{max(context.counter.remaining_query_count, 0):,}. Raise "
            f"the cap or lower the budget; nothing in {store.directory} was changed"
        )


def extend_run(store: RunStore, settings: Mapping[str, Any], images: Mapping[str, Any]) -> None:
    """Update the run directory to `settings` and `images`. Call it only after the victim's identity is checked."""
    stored_settings = store.get_metadata(metadata.SETTINGS)
    with store.open_transaction():
        if has_higher_budget(stored_settings, settings):
            _reopen_searches(store, stored_settings["--budget"], is_minimizing=settings["--eps"] == "min")
        if images.keys() != store.get_metadata(metadata.IMAGES).keys():
            store.reindex_rows({name: index for index, name in enumerate(images)})
            store.set_metadata(metadata.IMAGES, images)
        store.set_metadata(metadata.SETTINGS, settings)


def _should_reopen_row(row: Row) -> bool:
    """Return whether a higher budget continues the search of `row`."""
    return row.status in _UNSUCCESSFUL_STATUSES or is_failed_search(row)


def _reopen_searches(store: RunStore, old_budget: int, *, is_minimizing: bool) -> None:
    image_indices = {name: index for index, name in enumerate(store.get_metadata(metadata.IMAGES))}
    budgets = store.get_metadata(metadata.EARLIER_BUDGETS)
    for name in image_indices:
        if store.get_pixel_digest(name) is not None:
            budgets.setdefault(name, []).append(old_budget)
    store.set_metadata(metadata.EARLIER_BUDGETS, budgets)
    for row in store.load_rows():
        detail = store.load_detail(row)
        if _should_reopen_row(row):
            pending_row = replace(row, distance=None)
            pending_row.set_status(Status.PENDING, _BUDGET_RAISED_REASON)
            pending_row.file = pending_row.sent_file = pending_row.ceiling_file = ""
            store.save_row(image_indices[row.image], pending_row, detail)
        elif row.status is Status.BROKEN and is_minimizing:
            store.save_row(image_indices[row.image], row, replace(detail, is_refinement_pending=True))
