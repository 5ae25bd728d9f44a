"""Deriving the typed facts that an older report holds only in its messages.

This is the one module that reads the text of a message. Its phrases are those that earlier releases
stored, so they stay as they are when a message is reworded.
"""

from typing import Any

_PROVES_NOTHING = "that proves nothing"


def upgraded_goal(goal: Any) -> Any:
    """Return a stored goal with the fields that the release which wrote it did not have."""
    if not isinstance(goal, dict) or "proves_nothing" in goal or goal.get("name") != "max_drop":
        return goal
    _, phrase, reason = str(goal.get("doubt") or goal.get("summary")).partition(_PROVES_NOTHING)
    return goal | {"proves_nothing": True, "doubt": phrase + reason} if phrase else goal
