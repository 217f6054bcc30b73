from callboard import Approval, Summary
from callboard.journal.records import RECORDS, Handled
from callboard.journal.writes import RecordsRow


def row(conversation, number, mark="x", *, status="idle", updated=1.0, waits=False, due=None):
    approval = Approval(id="a", conversation=conversation, agent="clerk", tool="pay", arguments={}, call="c")
    summary = Summary(
        id=conversation, status=status, created_at=0, updated_at=updated, approvals=(approval,) * waits
    )
    return RecordsRow(
        conversation, number, RECORDS.pack([Handled(request=mark)]), summary, due, status == "running"
    )


def marks(journal, conversation):
    return [record.request for commit in journal.read(conversation) for record in commit]
