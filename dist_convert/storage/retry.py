"""Backs off through an outage of a remote store."""

import errno
import functools
import logging
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from dist_convert.errors import ConversionError, Failure, Refusal, redact

PATIENCE_SECONDS = 120
P = ParamSpec("P")
Result = TypeVar("Result")
log = logging.getLogger("dist_convert")

# By name, as their libraries are optional.
_BAD_SETUP = {
    "NoCredentialsError", "PartialCredentialsError", "ParamValidationError", "ProfileNotFound",
    "ClientAuthenticationError", "DefaultCredentialsError",
}  # fmt: skip


def _is_bad_setup(error: BaseException) -> bool:
    status = getattr(error, "status_code", None) or getattr(error, "status", None) or getattr(error, "code", None)
    return isinstance(error, PermissionError) or type(error).__name__ in _BAD_SETUP or status in (401, 403)


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno == errno.EINVAL:  # How s3fs reports a 400 or a 412.
        return False
    lasting = (ConversionError, FileNotFoundError, TypeError, NotImplementedError)
    return isinstance(error, Exception) and not isinstance(error, lasting) and not _is_bad_setup(error)


def patient(method: Callable[Concatenate[Any, P], Result]) -> Callable[Concatenate[Any, P], Result]:
    """Retries a method of a store. What still fails is raised without the library's text of a secret."""

    @functools.wraps(method)
    def call(self: Any, /, *arguments: P.args, **keywords: P.kwargs) -> Result:
        import tenacity

        def describe(error: BaseException | None) -> str:
            return redact(f"{self}: {type(error).__name__}: {error}")

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            wait=tenacity.wait_random_exponential(0.25, max=8),
            stop=tenacity.stop_after_delay(PATIENCE_SECONDS),
            before_sleep=lambda state: log.warning(
                "retrying %s", describe(state.outcome.exception() if state.outcome else None)
            ),
            reraise=True,
        )
        try:
            return retrying(method, self, *arguments, **keywords)
        except (ConversionError, FileNotFoundError):
            raise
        except Exception as error:
            if _is_bad_setup(error) or isinstance(error, TypeError | NotImplementedError):
                raise Refusal(f"{describe(error)}. Check the credentials and the storage options") from None
            raise Failure(describe(error)) from None

    return call
