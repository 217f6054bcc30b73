"""The routes for whoever is on call: failed conversations, and tenants' quotas."""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from pydantic import Field

from callboard.messages.errors import FailureCode
from callboard.messages.quotas import Period, Quota, QuotaUse
from callboard.runtime.retries import Retried
from callboard.server.api.shapes import Body, Id, given
from callboard.server.context import context_of
from callboard.server.json_body import ExactRoute

router = APIRouter(route_class=ExactRoute)


class RetryingAll(Body):
    since: float | None = Field(default=None, allow_inf_nan=False, strict=True)
    """Seconds since 1970. Older failures are left as they are."""
    error: FailureCode | None = None
    owner: Id = Field(default=None)  # type: ignore[assignment]  # It may be left out, but not null.
    tenant: Id = Field(default=None)  # type: ignore[assignment]
    dry_run: bool = Field(default=False, strict=True)
    """If true, the answer only says what would be retried."""


class NewQuota(Body):
    tenant: Id
    cost: float | None = Field(default=None, ge=0, allow_inf_nan=False, strict=True)
    """US dollars in each period. With neither this nor `concurrent`, the quota is removed."""
    per: Period = "month"
    concurrent: int | None = Field(default=None, ge=1, lt=2**31, strict=True)


@router.post("/retry")
async def retry_failed(request: Request, which: RetryingAll) -> list[Retried]:
    """Retry each conversation whose newest turn has failed. It answers once the new turns are stored."""
    return await context_of(request).runtime.retry_failed(
        since=which.since,
        error=which.error,
        owner=given(which.owner),
        tenant=given(which.tenant),
        dry_run=which.dry_run,
    )


@router.get("/quotas")
async def list_quotas(request: Request, tenant: Annotated[Id | None, Query()] = None) -> list[QuotaUse]:
    """Each tenant that has a quota, with what it has spent in the present period."""
    return await context_of(request).runtime.quotas(tenant=given(tenant))


@router.post("/quotas", status_code=204)
async def set_quota(request: Request, new: NewQuota) -> None:
    """It is in force at once. Staff who are confined to a tenant may not set one."""
    await context_of(request).runtime.set_quota(new.tenant, Quota(new.cost, new.per, new.concurrent))
