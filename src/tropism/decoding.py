"""The one place where the bytes of a file that a person saved become text."""

import json
import logging

from bs4 import UnicodeDammit

_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]  # as charset-normalizer names them

logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())  # it takes an empty file for a failure, and says so


def decode(data: bytes) -> str:
    """Read UTF-8, -16 or -32, told apart by the rule that JSON and YAML share, or else Windows-1252.

    Statistical detectors misread short files, so the library guesses only for bytes that are none of these.
    """
    encodings = [json.detect_encoding(data), "windows-1252"]
    return UnicodeDammit(data, user_encodings=encodings, exclude_encodings=_WIDE).unicode_markup or ""
