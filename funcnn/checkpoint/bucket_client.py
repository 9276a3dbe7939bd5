"""The obstore client of a bucket, and its errors without their secrets."""

import functools
import os
import re
from datetime import timedelta
from typing import Any

from funcnn.core.extras import require

SCHEMES = {"s3": "S3Store", "gs": "GCSStore"}
# obstore would go on for three minutes. This leaves room to repeat a request that took its 30 s once.
RETRIES = {
    "max_retries": 8,
    "retry_timeout": timedelta(seconds=40),
    "backoff": {"init_backoff": timedelta(seconds=0.2), "max_backoff": timedelta(seconds=3), "base": 3},
}

_SENT = {
    "s3": "AWS_(ACCESS_KEY_ID|SESSION_TOKEN|(DEFAULT_)?REGION|ENDPOINT_URL(_S3)?)",
    "gs": "GOOGLE_(BEARER_TOKEN|BASE_URL)",
}
_ENDPOINT = re.compile(r"https?://([^\s/]*@)?[^\s/@]+(/[^\s@]*)?", re.IGNORECASE)
_DETAILS = "Debug source:"
_ADDRESS = re.compile(r"(https?://)(?:\S*@)?([^\s/?#]*)\S*")
_SECRET = re.compile("KEY|TOKEN|SECRET|ACCOUNT|CREDENTIALS")  # A key can stand where its path should.
_ADVICE = {
    "/latest/api/token|/latest/meta-data|/computeMetadata": (
        "The environment holds no credentials either: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (~/.aws is "
        "not read), or GOOGLE_SERVICE_ACCOUNT. For a public bucket set AWS_ or GOOGLE_SKIP_SIGNATURE=true."
    ),
    "TimedOut": "On a slow link, set AWS_TIMEOUT or GOOGLE_TIMEOUT, as in 5m.",
    "builder error": "An endpoint without TLS needs AWS_ALLOW_HTTP=true.",
    "PermanentRedirect|without LOCATION|AuthorizationHeaderMalformed": "Set AWS_REGION to the bucket's region.",
}


class BucketError(OSError):
    """A request failed. It says nothing about the checkpoint, which is neither missing nor damaged for it."""


class NoAnswerError(BucketError):
    """The server could not be reached."""


def _settings() -> tuple[tuple[str, str], ...]:
    return tuple((name, os.environ[name]) for name in os.environ if name.startswith(("AWS_", "GOOGLE_")))


@functools.lru_cache(maxsize=16)
def _store(scheme: str, bucket: str, patient: bool, identity: object) -> Any:
    url = f"{scheme}://{bucket}"
    kind = getattr(require("obstore.store", url), SCHEMES[scheme])
    for name, value in _settings():  # obstore would panic.
        if re.fullmatch(_SENT[scheme], name) and not value.isprintable():
            raise ValueError(f"{url}: {name} holds a line break or a control character. Remove it.")
        if re.fullmatch(_SENT[scheme], name) and "URL" in name and not _ENDPOINT.fullmatch(value):
            raise ValueError(f"{url}: {name} must be an address such as https://host:9000.")
    # `client_options` would discard those of the environment.
    return kind(bucket, retry_config=RETRIES, **({"timeout": "1h"} if patient else {}))


def store(scheme: str, bucket: str, patient: bool = False) -> Any:
    """The client that the environment describes now. A `patient` one lets a request take an hour."""
    return _store(scheme, bucket, patient, (os.getpid(), _settings()))


def _cause(text: str) -> str:
    """A server's answer can repeat the request's token, and an address can hold one, so little is quoted."""
    for name, value in _settings():
        if _SECRET.search(name) and len(value) > 5:
            text = text.replace(value, f"<{name}>")
    summary, _, details = text.partition(_DETAILS)
    if status := re.search(r"status code: (\d{3}[^:\n]*)", summary):
        server = _ADDRESS.search(summary)
        said = [found[1] for found in re.finditer(r"<(?:Code|Message)>(.+?)</", summary)]
        cause = ": ".join([f"{server[0] if server else 'the server'} answered {status[1]}", *said])
    else:
        reasons = re.findall(r'message: "([^"]*)"|source: (TimedOut)', details)
        cause = ": ".join([summary.strip().partition("\n")[0], *map("".join, reasons[-1:])])
    cause = _ADDRESS.sub(r"\1\2", cause)
    advice = [sentence for sign, sentence in _ADVICE.items() if re.search(sign, text)]
    return " ".join([f"{cause.rstrip('.')}.", *advice[:1]])


def translated(error: Exception, url: object) -> OSError | None:
    """What to raise in place of one of obstore's errors. None for any other error."""
    kind, text = type(error), str(error)
    if _DETAILS not in text and "obstore" not in kind.__module__:
        return None
    message = f"{url}: {_cause(text)}"
    if "NoSuchBucket" in text:
        return BucketError(message)
    if kind is FileNotFoundError or kind.__name__ == "PreconditionError":
        return FileNotFoundError(message)  # The object is gone, or at least the version that was asked for.
    if kind.__name__ == "AlreadyExistsError":
        return FileExistsError(message)
    return (NoAnswerError if "HTTP error" in text else BucketError)(message)
