"""Study IDs that are stable across runs and machines, and valid file names on every system."""

import hashlib
import re

_MAX_NAME_BYTES = 100
_WINDOWS_RESERVED_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def compute_short_hash(text: str) -> str:
    """Return the first eight hex digits of the SHA-256 of `text`."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]


def sanitize_id(name: str) -> str:
    """Return `name` if it is a safe file name, else its safe characters and a hash of `name`."""
    safe_name = re.sub(r"[^\w.+ -]+", "_", name)
    safe_name = safe_name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore").strip(". -+")
    if safe_name and safe_name == name and not _WINDOWS_RESERVED_NAME.fullmatch(name):
        return name
    return f"{safe_name.replace('.', '_') or 'study'}_{compute_short_hash(name)}"
