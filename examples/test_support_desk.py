"""Testing a team: the model is scripted, and all else is real. Needs no key and starts no Ray.

pytest examples/test_support_desk.py
"""

from support_desk import team

from callboard.testing import call, transfer


def test_billing_takes_over_and_never_sees_the_card(rehearse, emulator):
    chat = rehearse(team, triage=[transfer("billing")], billing=["Let me look."])

    reply = chat.send("My card 4242 4242 4242 4242 was charged twice")

    assert (reply.agent, reply.text) == ("billing", "Let me look.")
    (seen_by_billing,) = emulator.requests[-1].texts("user")
    assert "charged twice" in seen_by_billing and "4242" not in seen_by_billing


def test_a_large_refund_waits_for_a_person(rehearse):
    refund = call("refund", order="A-17", cents=8900)
    chat = rehearse(team, triage=[transfer("billing")], billing=[refund, "It is on its way."])

    (approval,) = chat.send("Please refund order A-17").approvals
    assert chat.data() == {}

    assert chat.decide(approval.id, approve=True).text == "It is on its way."
    assert chat.data() == {"refunded_cents": 8900}
