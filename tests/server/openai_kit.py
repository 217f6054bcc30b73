"""The four ways in which the official `openai` client asks `/v1`."""

import pytest
from openai.types.chat import ChatCompletion

SECRET = "0f8fad5b-d9cb-469f-a165-70867728950e"


def user(text):
    return {"role": "user", "content": text}


async def by_chat(client, messages, model="desk", **options):
    done = await client.chat.completions.create(model=model, messages=messages, **options)
    ChatCompletion.model_validate(done.model_dump())
    return done.choices[0].message.content


async def by_chat_stream(client, messages, model="desk", **options):
    async with client.chat.completions.stream(model=model, messages=messages, **options) as stream:
        return (await stream.get_final_completion()).choices[0].message.content


async def by_responses(client, messages, model="desk", **options):
    return (await client.responses.create(model=model, input=messages, **options)).output_text


async def by_responses_stream(client, messages, model="desk", **options):
    async with client.responses.stream(model=model, input=messages, **options) as stream:
        text = "".join([event.delta async for event in stream if event.type == "response.output_text.delta"])
        assert (await stream.get_final_response()).output_text == text
    return text


WAYS = pytest.mark.parametrize("ask", [by_chat, by_chat_stream, by_responses, by_responses_stream])


async def go_on(ask, client, history, text, **options):
    answer = await ask(client, [*history, user(text)], **options)
    return [*history, user(text), {"role": "assistant", "content": answer}]


def assistant(text):
    return {"role": "assistant", "content": text}


async def approve(runtime):
    (approval,) = await runtime.approvals()
    await runtime.conversation(approval.conversation).decide(approval.id, approve=True)


async def transcripts(runtime):
    found = [await runtime.conversation(one.id).transcript() for one in await runtime.conversations()]
    return sorted([entry.text for entry in entries if entry.role == "user"] for entries in found)
