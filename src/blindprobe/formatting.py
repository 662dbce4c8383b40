"""Format numbers and untrusted text for display."""

import re
from decimal import Decimal

NOT_AVAILABLE_TEXT = "n/a"
# The surrogate code points that `surrogateescape` cannot encode.
_INVALID_SURROGATE_PATTERN = re.compile("[\ud800-\udc7f\udd00-\udfff]")
_CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def to_valid_unicode(text: str) -> str:
    """Return `text` as valid Unicode. File name bytes that the locale could not decode are read as UTF-8 or escaped."""
    return (
        _INVALID_SURROGATE_PATTERN.sub("\ufffd", text)
        .encode(errors="surrogateescape")
        .decode(errors="backslashreplace")
    )


def to_printable(text: str) -> str:
    """Return `text` as one line, with terminal control and bidirectional formatting characters escaped."""
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], to_valid_unicode(text))


def format_percent(rate: float | None) -> str:
    """Format a `rate` in [0, 1] as a percentage. Only exactly 0 and 1 are shown as 0% and 100%."""
    if rate is None:
        return NOT_AVAILABLE_TEXT
    percentage = 100 * rate if rate in (0, 1) else min(max(100 * rate, 0.1), 99.9)
    return f"{percentage:.3g}%" if percentage >= 10 else f"{round(percentage, 1):g}%"


def format_number(value: float | None) -> str:
    """Format `value` with three significant digits, or as an integer from a magnitude of 100."""
    if value is None:
        return NOT_AVAILABLE_TEXT
    return f"{value:,.0f}" if abs(value) >= 100 else _format_significant_digits(value, 3)


def format_money(amount: float) -> str:
    """Format `amount`, which is in the currency of `--price`, without a currency name."""
    return f"{amount:,.2f}" if amount >= 0.1 or not amount else _format_significant_digits(amount, 2)


def format_cost(amount: float, currency: str | None) -> str:
    """Format `amount`, followed by its currency."""
    return f"{format_money(amount)} {format_currency(currency)}"


def format_currency(currency: str | None) -> str:
    return currency or "in the currency of --price"


def _format_significant_digits(value: float, digit_count: int) -> str:
    """Round `value` to `digit_count` significant digits, and format it without an exponent."""
    rounded_value = Decimal(f"{value:.{digit_count}g}")
    return f"{rounded_value:f}"


def format_count(count: float, singular_noun: str, plural_noun: str = "") -> str:
    """Format `count` with its noun. `plural_noun` defaults to `singular_noun` plus "s"."""
    return f"{format_number(count)} {singular_noun if count == 1 else plural_noun or singular_noun + 's'}"


def join_truncated(items: list[str], max_items: int, separator: str = ", ") -> str:
    """Join the first `max_items` of `items`, followed by the number of omitted items."""
    suffix = [f"and {len(items) - max_items:,} more"] if len(items) > max_items else []
    return separator.join(items[:max_items] + suffix)
