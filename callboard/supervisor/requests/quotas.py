"""The requests about tenants' quotas."""

import time

from callboard.journal.base import Journal
from callboard.journal.writes import QuotaRow
from callboard.messages import requests as q
from callboard.messages.quotas import QuotaUse
from callboard.messages.slot_frames import HasQuota
from callboard.supervisor.requests.table import Call, handles


@handles(q.SetQuota, "writing", whole_store=True)
async def set_quota(call: Call, request: q.SetQuota) -> None:
    call.cache.write(QuotaRow(request.tenant, request.quota))
    await call.cache.committed()
    await reload_quota(call, q.ReloadQuota(tenant=request.tenant))  # Its caller may not live to ask for that.


@handles(q.ReloadQuota, whole_store=True)
async def reload_quota(call: Call, request: q.ReloadQuota) -> None:
    if supervisor := call.store.supervisor:
        await supervisor.quotas.reload(request.tenant)
        supervisor.rate_limiter.send_back(request.tenant)
        if supervisor.quotas.applies_to(request.tenant):
            for peer in supervisor.dispatcher.peers.values():
                call.cache.send(peer, HasQuota(tenant=request.tenant))


@handles(q.ListQuotas, whole_store=True)
async def list_quotas(call: Call, wanted: q.ListQuotas) -> list[QuotaUse]:
    now = call.store.supervisor.clock() if call.store.supervisor else time.time()
    return await call.cache.read(Journal.quota_uses, now, [wanted.tenant] if wanted.tenant else None)
