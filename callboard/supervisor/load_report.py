"""What a shard tells the actor manager with each heartbeat, for scaling, draining and `status`."""

from collections import Counter
from collections.abc import Iterable

from callboard.supervisor.dispatch import Dispatcher
from callboard.supervisor.membership import Load
from callboard.supervisor.rate_limiter import RateLimiter
from callboard.supervisor.requests.result_checks import ResultChecks
from callboard.supervisor.retirement import Retirement
from callboard.supervisor.scheduler import Scheduler
from callboard.supervisor.storage.cache import ConversationCache
from callboard.supervisor.storage.cached_conversation import CachedConversation


class LoadReport:
    def __init__(
        self,
        cache: ConversationCache,
        dispatcher: Dispatcher,
        scheduler: Scheduler,
        rate_limiter: RateLimiter,
        result_checks: ResultChecks,
    ) -> None:
        self._cache, self._dispatcher, self._scheduler = cache, dispatcher, scheduler
        self._rate_limiter, self._result_checks = rate_limiter, result_checks
        self._retirement = Retirement(dispatcher)

    def make(self, running: Iterable[CachedConversation], now: float, *, is_recovered: bool) -> Load:
        states, in_memory = [cached.state for cached in running], self._cache.conversations.values()
        jobs = [job for state in states for tree in state.trees for job in tree.jobs.values()]
        waiting = self._result_checks.waiting.copy()
        for agent, count in (one for state in states for one in self._dispatcher.wanted(state)):
            waiting[agent] += count
        scheduled = len(self._scheduler.queue) - self._scheduler.queue.count("upkeep")
        return Load(
            open_work=self._retirement.review(in_memory, now) if is_recovered else {},
            # Until the unfinished turns are known, no replica may be taken for drained.
            membership=self._dispatcher.membership.version if is_recovered else -1,
            held=Counter(job.holder for job in jobs if job.holder),
            waiting=waiting,
            conversations=len(in_memory),
            running=len(states),
            queued=sum(len(state.queue) for state in states) + self._rate_limiter.queued + scheduled,
        )
