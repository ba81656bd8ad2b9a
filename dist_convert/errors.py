"""The two ways in which a run ends badly, and the care that their messages need."""

import re
from collections.abc import Iterable, Mapping

_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+:[^/\s]*@|(?<=http://)[^/@\s]+@|(?<=https://)[^/@\s]+@")
_URL_QUERY = re.compile(r"(://[^\s?'\"]*)\?[^\s'\"]+")
_SECRET_OPTION = re.compile(r"key|secret|token|pass|credential|connection_string|auth|cookie", re.IGNORECASE)
_secrets: set[str] = set()


class ConversionError(Exception):
    """Base of the errors that this package raises on purpose. The text never holds a secret."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class Refusal(ConversionError):
    """The job or its input is wrong, and a retry cannot help."""


class Failure(ConversionError):
    """The run broke off. The same job resumes it."""


def refuse_if(reasons: Iterable[str]) -> None:
    """Raises one refusal that gives all the reasons, if there are any."""
    unique = list(dict.fromkeys(reasons))
    if len(unique) > 1:
        raise Refusal(f"{len(unique)} problems:" + "".join(f"\n- {reason}" for reason in unique))
    if unique:
        raise Refusal(unique[0])


def some(names: Iterable[object], limit: int = 5) -> str:
    """A list for a message, cut short: "a, b and 7 more"."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def remember_secrets(options: Mapping[str, object]) -> None:
    """Makes `redact` hide the credentials among these storage options, should a library echo them."""
    for key, value in options.items():
        if isinstance(value, Mapping):
            remember_secrets(value)
        elif isinstance(value, str) and len(value) >= 8 and _SECRET_OPTION.search(key):
            _secrets.add(value)


def redact(text: str) -> str:
    for secret in tuple(_secrets):
        text = text.replace(secret, "***")
    return _URL_QUERY.sub(r"\1", _URL_LOGIN.sub("", text))
