"""What format 3 added, asked of older stores: as they are, and once they have been migrated."""

from datetime import timedelta

import pytest
from helpers import collect
from sample_stores import load_sample

from callboard import Agent, Quota, Runtime, Team


async def ask_all(stored):
    acme = stored.for_tenant("acme")
    assert await acme.conversations() == []
    assert await acme.conversations(failed=True) == await acme.retry_failed(dry_run=True) == []
    assert await acme.approvals() == await acme.pending() == await acme.inbox() == []
    assert await acme.usage(by=["tenant"]) == await collect(acme.events(follow=False)) == []
    assert not (await acme.waiting()).approvals
    assert await stored.quotas() == await stored.timings() == await stored.timings(since=None) == []
    assert await stored.conversations(since=timedelta(0)) == []
    every = await stored.conversations()
    failed = [one for one in every if one.error and one.status == "idle"]
    assert await stored.conversations(failed=True) == failed
    assert await stored.conversations(error="diverged") == []
    assert [one.conversation for one in await stored.retry_failed(dry_run=True)] == failed
    timers = [await stored.conversation(one.id).timers() for one in every]
    return every, timers, await stored.usage(by=["tenant", "release", "day", "agent", "model", "owner"])


@pytest.mark.parametrize(("sample", "name"), [("format_1", "triage"), ("format_2_shop", "shop")])
async def test_the_new_questions_have_the_same_answers_before_and_after_a_migration(store, sample, name):
    load_sample(store, sample)
    team = Team(Agent("desk"), name=name, model="any")
    async with Runtime.open_store(team, store) as stored:
        before = await ask_all(stored)
    async with Runtime.open_store(team, store, write=True) as stored:
        assert await ask_all(stored) == before
        assert await stored.purge(tenant="acme") == 0
        await stored.set_quota("acme", Quota(cost=5))
        assert [one.spent for one in await stored.quotas()] == [0]
