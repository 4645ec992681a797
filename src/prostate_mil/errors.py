"""User-facing exceptions. Each message names the cause and, where there is one, the remedy."""


class ProstateMilError(Exception):
    """Base class of the errors that invalid input causes, as opposed to bugs in this package."""


class InputError(ProstateMilError, ValueError):
    """A fatal error, such as an invalid setting, an unreadable table or model, or no studies."""


class StudyError(ProstateMilError, ValueError):
    """One study cannot be scored. A batch records the message as its reason and continues."""
