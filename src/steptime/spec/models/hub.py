"""Fetches a config.json, with ModelOpt's hf_quant_config.json if there is one, from the Hugging Face Hub."""

import re
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from steptime.spec.errors import SteptimeError

HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
# A table may name one model in every row, and each try can wait for a timeout.
RETRY_AFTER_S = 30

_FIXES = {
    401: "renew HF_TOKEN or log in again",
    # What a fine-grained token gets for a gated model, even after its terms are accepted.
    403: "check that HF_TOKEN may read it",
    429: "wait for the rate limit, which is higher with HF_TOKEN",
}
_failures: dict[str, tuple[float, str]] = {}


@cache
def download_config(hub_id: str) -> Path:
    """The file in huggingface_hub's cache, which also answers when the Hub cannot be reached."""
    failed_at, message = _failures.get(hub_id, (-float("inf"), ""))
    if time.monotonic() - failed_at < RETRY_AFTER_S:
        raise SteptimeError(message)
    import huggingface_hub as hub
    from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError

    try:
        # This fails at once without a network, where a download would retry for half a minute.
        hub.get_hf_file_metadata(hub.hf_hub_url(hub_id, "config.json"))
        path = Path(hub.hf_hub_download(hub_id, "config.json"))
        # It lands beside config.json, which may not say that the weights are quantised.
        with suppress(RemoteEntryNotFoundError):
            hub.hf_hub_download(hub_id, "hf_quant_config.json")
        return path
    # huggingface_hub passes on its HTTP client's errors, whose classes change between its versions.
    except Exception as error:
        valid = not isinstance(error, HFValidationError)
        if valid and isinstance(cached := hub.try_to_load_from_cache(hub_id, "config.json"), str):
            return Path(cached)
        instead = "give the path of its config.json, or a name from `steptime models`"
        _failures[hub_id] = (time.monotonic(), explain_failure(hub_id, error, instead))
        raise SteptimeError(_failures[hub_id][1]) from error


def explain_failure(hub_id: str, error: Exception, instead: str, file: str = "config.json") -> str:
    """Why `file` did not come, and the fix. `instead` says how to do without the Hub."""
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return f"{hub_id} is gated: accept its terms on huggingface.co and set HF_TOKEN, or {instead}"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{hub_id} is neither a path nor a model on the Hub; check the spelling, or set HF_TOKEN if it is private"
        )
    if isinstance(error, errors.RemoteEntryNotFoundError):
        fix = "for an adapter or a GGUF file, give its base model" if file == "config.json" else instead
        return f"{hub_id} has no {file}; {fix}"
    if constants.HF_HUB_OFFLINE:
        return f"{hub_id} is not in the Hugging Face cache and HF_HUB_OFFLINE is set; unset it, or {instead}"
    cause = error.__cause__ or error
    reason, fix = type(cause).__name__, "check the network"
    if isinstance(error, errors.DisabledRepoError) or isinstance(cause, errors.DisabledRepoError):
        return f"{hub_id} is disabled on the Hugging Face Hub; {instead}"
    if status := getattr(getattr(cause, "response", None), "status_code", None):
        reason, fix = f"HTTP {status}", _FIXES.get(status, "try again later")
    elif isinstance(error, OSError) and error.strerror:
        reason, fix = error.strerror, f"check that {error.filename or constants.HF_HUB_CACHE} can be written"
    return f"cannot fetch {hub_id} from the Hugging Face Hub ({reason}); {fix}, or {instead}"
