import pytest

from tuneloft.errors import DeviceBusyError, InputError, TuneloftError
from tuneloft.protocol.chat import REPLIES, Refusal


@pytest.mark.parametrize("kind", [InputError, DeviceBusyError, TuneloftError])
def test_an_error_in_the_middle_of_a_chat_reaches_a_remote_caller_as_what_it_was(kind):
    heard = REPLIES.validate_json(Refusal.of(kind("Not now.")).model_dump_json()).error

    assert (type(heard), str(heard)) == (kind, "Not now.")
