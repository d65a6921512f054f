"""Number formats that the report and the commands share."""


def format_percent(fraction: float) -> str:
    """Format a fraction in [0, 1] with one decimal, but never round it to 0% or 100%."""
    if 0 < fraction < 0.001:
        return "under 0.1%"
    return "over 99.9%" if 0.999 < fraction < 1 else f"{fraction:.1%}"
