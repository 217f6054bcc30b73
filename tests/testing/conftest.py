from contextlib import ExitStack, contextmanager

import openai
import pytest

from callboard.testing import Emulator


class Wire:
    """An emulator and the real `openai` client, which checks every response against its own types."""

    def __init__(self, emulator, http):
        self.emulator = emulator
        self.http = http
        self.client = self.connect()

    def connect(self, **options):
        defaults = {"base_url": self.emulator.base_url, "api_key": "key", "_strict_response_validation": True}
        return openai.OpenAI(http_client=self.http, max_retries=0, **{**defaults, **options})

    def will_say(self, *replies):
        """These replies in order, and "Fine." from then on."""
        remaining = iter(replies)
        self.emulator.play = lambda request: next(remaining, "Fine.")

    def respond(self, input="Hello", **options):
        return self.client.responses.create(input=input, **{"model": "emulated", **options})

    def chat(self, messages="Hello", **options):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.client.chat.completions.create(messages=messages, **{"model": "emulated", **options})

    def output(self, reply, input="Hello", **options):
        """The items that the API gives for `reply`, ready to be sent back."""
        self.will_say(reply)
        return [item.to_dict() for item in self.respond(input, **options).output]

    @property
    def seen(self):
        return self.emulator.requests[-1].seen

    @contextmanager
    def refuses(self, rule, text="", *, status=400, **fields):
        before = len(self.emulator.refusals)
        with pytest.raises(openai.APIStatusError) as caught:
            yield
        assert [refusal.rule for refusal in self.emulator.refusals[before:]] == [rule]
        assert caught.value.status_code == status
        assert text in caught.value.body["message"]
        assert {key: caught.value.body[key] for key in fields} == fields


@pytest.fixture(scope="session")
def loopback_http():
    # Shared because building a client loads the certificate store.
    with openai.DefaultHttpxClient(trust_env=False, timeout=30) as http:
        yield http


@pytest.fixture
def start(loopback_http):
    with ExitStack() as stack:

        def start(play=lambda request: "Fine.", **options):
            return Wire(stack.enter_context(Emulator(play, **options)), loopback_http)

        yield start


@pytest.fixture
def wire(start):
    return start()
