"""What the decorators leave on classes and functions."""

from typing import Any

# The attributes in which the decorators leave their marks.
OPTIONS = "__rankwise_options__"
STATE_PART = "__rankwise_state_part__"
LAYOUT = "__rankwise_layout__"
ROLES = "__rankwise_roles__"

DEFAULT_ROLE = "default"
DEFAULT_OPTIONS: dict[str, Any] = {
    "dispatch": None,
    "execute": "all",
    "collect": "none",
    "group": None,
    "over": None,
    "chunk": None,
    "concurrent": False,
    "skip_empty": False,
    "retry": False,
    "whole": [],
}


def underlying(member: Any) -> Any:
    """The function of a static or class method."""
    return member.__func__ if isinstance(member, (staticmethod, classmethod)) else member
