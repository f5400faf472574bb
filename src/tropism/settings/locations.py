"""How a setting names one variable of a file."""

import os
import re


def split_variable(text: str) -> tuple[str, str | None]:
    """The path and the variable in "FILE:VARIABLE" or "FOLDER:VARIABLE"."""
    chosen = re.fullmatch(r"(.{2,}):(/?[\w*][^:\\]*)", text)  # one letter before a colon is a drive
    if chosen and not os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111 (never raise)
        return chosen[1], chosen[2]
    return text, None
