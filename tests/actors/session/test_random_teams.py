"""Random teams, models, filters, modes and server faults, against a plain model of the promises.

Every piece of text is a unique token, so a request shows exactly which messages the model saw.
"""

import os
import random
import re
from collections import defaultdict

import pytest
from helpers import collect, outline

from callboard import Agent, Handoff, Limits, Retries, Runtime, Team, Worker, filters, tool
from callboard.models.rendering import ANSWER_NOW
from callboard.testing import Answer, Emulator, call, faults, replay

SEEDS = int(os.environ.get("CALLBOARD_SEEDS", 30 if os.environ.get("CI") else 4))
NAMES = ["ann", "bob", "cy", "dee"]
MODES = [{}, {"state": "chain"}, {"state": "conversation"}, {"api": "chat"}]
TOKEN = re.compile(r"<(\w+)>")
SECRET = "s3cret"


async def users_only(entries):
    return [entry for entry in entries if entry.role == "user"]


def newest_request(held):
    return max((i for i, (role, _, _) in enumerate(held) if role == "user"), default=len(held))


def expect_nest(held):
    cut = newest_request(held)
    if not cut:
        return held
    tokens = tuple(token for _, tokens, _ in held[:cut] for token in tokens)
    return [("note", tokens, any(secret for _, _, secret in held[:cut])), *held[cut:]]


def expect_last_two(held):
    return [one for i, one in enumerate(held) if i >= len(held) - 2 or i == newest_request(held)]


# Each filter, and what it should do to a list of (role, tokens, whether the secret is still in it).
FILTERS = [
    (None, None),
    (None, None),
    (filters.last(2), expect_last_two),
    (filters.nest(), expect_nest),
    (filters.redact(SECRET), lambda held: [(role, tokens, False) for role, tokens, _ in held]),
    (filters.nothing(), lambda held: []),
    (users_only, lambda held: [one for one in held if one[0] == "user"]),
]


def private(label: str):
    return f"private-result-{label}"


@tool(share=True)
def public(label: str):
    return f"<{label}>"


class Scenario:
    def __init__(self, seed):
        self.seed = seed
        dice = random.Random(seed)
        self.edges = {
            (kind, sender, target): dice.choice(FILTERS)
            for sender in NAMES
            for kind, most in (("transfer", 3), ("assign", 1))
            for target in dice.sample(
                [name for name in NAMES if name != sender], dice.randint(most // 2, most)
            )
        }

    def team(self, model_of):
        def edges(kind, edge, name):
            return [edge(t, filter=f) for (k, s, t), (f, _) in self.edges.items() if (k, s) == (kind, name)]

        agents = [
            Agent(
                name,
                instructions=f"I am {name}.",
                model=model_of(name),
                tools=[private, public],
                handoffs=edges("transfer", Handoff, name),
                workers=edges("assign", Worker, name),
            )
            for name in NAMES
        ]
        return Team(*agents, limits=Limits(model_calls=200, handoffs=50, depth=2))

    def respond(self, request):
        """Depends only on the seed and on what the model sees."""
        dice = random.Random(f"{self.seed} {request.agent} {outline(request)}")
        label = f"{request.agent}_{dice.getrandbits(40):x}"
        calls = []
        if dice.random() < (0.35 if request.results else 0.65):
            for number in range(dice.choice([1, 1, 2, 3])):
                name = dice.choice([*request.tools, *request.tools[2:], "invented"])
                key = {"assign": "task", "transfer": None}.get(name.split("_")[0], "label")
                calls.append(
                    call(name, **({key: f"{label}_{number}"} if key and dice.random() < 0.9 else {}))
                )
        return Answer(f"<{label}> {SECRET}" if not calls or dice.random() < 0.4 else "", calls=calls)

    async def run(self, store, mode_of, fault_rate):
        dice, answered, failures = random.Random(self.seed), [], defaultdict(int)

        async def play(request):
            if request.last.text == ANSWER_NOW:  # It follows an empty reply, in that one request.
                request.seen = request.seen[:-1]
            answer, key = self.respond(request), str((request.agent, outline(request)))
            if dice.random() < fault_rate and failures[key] < 2:
                failures[key] += 1
                if dice.random() < 0.3:
                    server.forget()
                cut = {"after": dice.choice([0, 1, None]), "keep": dice.random() < 0.5}
                broken = [
                    faults.drop(answer, **cut),
                    faults.truncate(answer, **cut),
                    faults.error_event(answer),
                ]
                return dice.choice(
                    [*broken, faults.server_error(), faults.rate_limit(), faults.failed(), faults.empty()]
                )
            answered.append((request, answer))
            return answer

        with Emulator(play, reasoning=True) as server:
            retries = Retries(attempts=8, first_wait=0.001)
            team = self.team(lambda name: server.model(vendor=None, retries=retries, **mode_of(name)))
            events = []
            for turns in (range(3), range(3, 5)):
                async with Runtime(team, address="inline", store=store) as runtime:
                    for turn in turns:
                        events += await collect(runtime.conversation("c").stream(f"<user{turn}> {SECRET}"))
        expired = (
            {"previous_response_not_found", "conversation_not_found", "response_not_found"}
            if fault_rate
            else set()
        )
        assert {refusal.rule for refusal in server.refusals} <= expired
        return answered, events


def check_request(request):
    assert request.instructions == f"I am {request.agent}."
    seen = [one for one in request.seen if one.kind != "reasoning"]
    assert seen[-1].kind != "assistant"
    assert not (seen[-1].kind == "result" and seen[-1].text.startswith("Transferred"))
    assert not request.texts("system")
    calls = [one for one in seen if one.kind == "call"]
    assert [one.call_id for one in calls] == [one.call_id for one in seen if one.kind == "result"]
    labels = re.findall(r'(?:"label": "|private-result-)([a-z]+)_', " ".join(request.texts("call", "result")))
    assert set(labels) <= {request.agent}, "another agent's tool traffic"
    assert "private-result" not in " ".join(request.texts("user", "assistant"))


def shown(request):
    """The transcript in a request: its messages, and the agent's own shared results."""
    texts = [
        s.text
        for s in request.seen
        if s.kind in ("user", "assistant") or (s.kind, s.name) == ("result", "public")
    ]
    return [(token, SECRET in text) for text in texts for token in TOKEN.findall(text)]


class Oracle:
    """Follows the stored events, and works out what each session ought to hold."""

    def __init__(self, scenario, events):
        self.scenario = scenario
        self.held = defaultdict(list)
        self.results = defaultdict(set)
        self.order = {}
        self.expected = {}
        """By the label of a response: what its agent held when it asked for it."""
        for event in events:
            getattr(self, f"_on_{event.type}", lambda *_: None)(event, event.assignment or event.agent)

    def _add(self, session, role, token, secret=True):
        self.order.setdefault(token, len(self.order))
        self.held[session].append((role, (token,), secret))
        self.held[session].sort(key=lambda one: min(map(self.order.get, one[1])))

    def _note_request(self, session, label):
        self.expected.setdefault(label, (list(self.held[session]), set(self.results[session])))

    def _on_input(self, event, session):
        self._add(session, "user", TOKEN.match(event.text)[1])

    def _on_message(self, event, session):
        self._note_request(session, TOKEN.match(event.text)[1])
        self._add(session, "assistant", TOKEN.match(event.text)[1])

    def _on_tool_call(self, event, session):
        if label := event.arguments.get("label"):
            self._note_request(session, label.rpartition("_")[0])
            self.order[label] = len(self.order)

    def _on_tool_result(self, event, session):
        if (event.tool, event.outcome) == ("public", "ok"):
            self._add(session, "note", TOKEN.match(event.text)[1], secret=False)
            self.results[session].add(TOKEN.match(event.text)[1])

    def _on_assignment(self, event, session):
        _, narrow = self.scenario.edges["assign", event.agent, event.target]
        self.held[event.envelope] = list((narrow or list)(self.held[session]))

    def _on_handoff(self, event, session):
        _, narrow = self.scenario.edges["transfer", event.agent, event.target]
        if narrow:
            self.held[event.target] = list(narrow(self.held[session]))
            return
        held = self.held[event.target]
        for new in self.held[session]:
            if not set(new[1]) <= {token for _, tokens, _ in held for token in tokens}:
                held[:] = [*(old for old in held if not set(old[1]) <= set(new[1])), new]
        held.sort(key=lambda one: min(map(self.order.get, one[1])))

    def check(self, request, answer):
        labels = TOKEN.findall(answer.text) + re.findall(
            r'"label": "(\w+)_\d"', "".join(c.arguments for c in answer.calls)
        )
        if not labels:
            return False
        held, own_results = self.expected[labels[0]]
        # An agent keeps its own results whatever the filter, so those are checked apart.
        actual = shown(request)
        assert own_results <= {token for token, _ in actual}, "an agent forgot its own result"
        wanted = [
            (token, secret) for _, tokens, secret in held for token in tokens if token not in own_results
        ]
        assert [one for one in actual if one[0] not in own_results] == wanted
        tokens = [token for token, _ in wanted]
        assert len(set(tokens)) == len(tokens), "a message stands twice"
        assert tokens == sorted(tokens, key=self.order.get), "messages are out of order"
        return True


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.slow
async def test_the_promises_on_history_hold_and_all_modes_show_the_same(seed, tmp_path):
    scenario, dice = Scenario(seed), random.Random(seed)
    mixed = {name: dice.choice(MODES) for name in NAMES}
    runs = [(lambda name, mode=mode: mode, 0.15 if number else 0) for number, mode in enumerate(MODES)] + [
        (mixed.get, 0.15)
    ]
    conversations = []
    for number, (mode_of, fault_rate) in enumerate(runs):
        answered, events = await scenario.run(tmp_path / f"{number}.db", mode_of, fault_rate)
        oracle = Oracle(scenario, events)
        for request, _ in answered:
            check_request(request)
        assert sum(oracle.check(request, answer) for request, answer in answered) >= 5
        conversations.append(sorted((request.agent, outline(request)) for request, _ in answered))
    assert all(conversation == conversations[0] for conversation in conversations)


@pytest.mark.parametrize("seed", range(SEEDS // 4))
@pytest.mark.slow
async def test_a_replay_to_the_same_team_shows_its_models_the_same(seed, tmp_path):
    scenario = Scenario(seed)
    answered, _ = await scenario.run(tmp_path / "store.db", lambda _: {}, 0)
    with Emulator(scenario.respond, reasoning=True) as server:
        report = replay(scenario.team(lambda _: server.model()), store=tmp_path / "store.db")
    assert not report.changed, str(report)
    assert sorted(map(outline, server.requests)) == sorted(outline(request) for request, _ in answered)
