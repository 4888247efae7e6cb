"""What the Hub's refusals mean, for models and datasets alike, and what to do about each."""

from typing import Literal

from huggingface_hub import constants, errors

from ..errors import InputError

GIVE_A_TOKEN = "give it at the Model step, or as HF_TOKEN"


def hub_answer(error: BaseException | None) -> errors.HfHubHTTPError | None:
    """The Hub's client and `datasets` wrap most refusals in an error about the connection."""
    while error is not None and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    return error


def hub_refusal(name: str, kind: Literal["model", "dataset"], error: BaseException) -> InputError | None:
    """None if the Hub has not refused, but is busy, down or out of reach."""
    if (answer := hub_answer(error)) is None:
        return None
    status, said = answer.response.status_code, answer.server_message or ""
    signed_in = "Authorization" in answer.response.request.headers
    page = f"{constants.ENDPOINT}/{'datasets/' if kind == 'dataset' else ''}{name}"
    tokens = f"{constants.ENDPOINT}/settings/tokens"
    terms = "Accept its licence" if kind == "model" else "Accept its terms"
    if isinstance(answer, errors.GatedRepoError) and status == 401:
        cause = (
            f"{name} is gated. {terms} at {page}, then create a read token at {tokens} and {GIVE_A_TOKEN}."
        )
    elif isinstance(answer, errors.GatedRepoError):
        cause = (
            f"{name} is gated, and this token's account has not been let in. {terms} at {page} with that "
            "account. If you have, that page shows whether the authors have answered."
        )
    elif isinstance(answer, errors.DisabledRepoError):
        cause = f"The Hub has disabled {name}. Choose another {kind}."
    # So as not to give private names away, the Hub asks a stranger to sign in for any name that it lacks.
    elif isinstance(answer, errors.RepositoryNotFoundError) or (status == 401 and not signed_in):
        cause = (
            f"{name} is neither a {'folder' if kind == 'model' else 'file'} here nor a {kind} on the Hub. "
            f"Check the spelling; a private {kind} needs a Hub token that may read it."
        )
    elif status == 401:
        cause = (
            "The Hub does not accept the token: it is mistyped, has expired or was revoked. "
            f"Create another at {tokens} and {GIVE_A_TOKEN}."
        )
    elif status == 403 and "gated" in said:
        cause = (
            f"{name} is gated, and this fine-grained token may not read gated repositories. Edit it at "
            f"{tokens}, and allow read access to the public gated repositories that you can access."
        )
    elif status == 403 and not signed_in:
        cause = (
            f"The Hub does not let {name} be read (status 403). Check that no proxy blocks the Hub, "
            f"or create a read token at {tokens} and {GIVE_A_TOKEN}."
        )
    elif status == 403:
        cause = (
            f"The Hub does not let this token read {name} (status 403). "
            f"Check its permissions at {tokens}, and that no proxy blocks the Hub."
        )
    else:
        return None
    return InputError(cause)


def hub_trouble(error: BaseException) -> str:
    """Why there was no answer to use, where there was no refusal either."""
    if (answer := hub_answer(error)) is None:
        return "no answer"
    status = answer.response.status_code
    return "too many requests: a Hub token raises the limit" if status == 429 else f"status {status}"
