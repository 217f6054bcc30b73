"""Every route under /api, with what fills its path and body, for the tests that try them all."""

CHAT = "/api/conversations/{conversation}"
# The status for the owner, another customer and staff.
API_ROUTES = {
    ("GET", "/api/openapi.json"): (200, 200, 200),
    ("GET", "/api/conversations"): (200, 200, 200),
    ("POST", "/api/conversations"): (201, 201, 201),
    **{("GET", f"{CHAT}{part}"): (200, 404, 200) for part in ("", "/transcript", "/events", "/turns/{turn}")},
    ("POST", f"{CHAT}/messages"): (200, 404, 200),
    ("POST", f"{CHAT}/retry"): (409, 404, 409),
    ("POST", f"{CHAT}/cancel"): (204, 404, 204),
    ("POST", f"{CHAT}/close"): (204, 404, 204),
    ("POST", f"{CHAT}/approvals/{{approval}}"): (403, 404, 200),
    ("POST", f"{CHAT}/pending/{{pending}}"): (403, 404, 200),
    **{
        ("GET", path): (403, 403, 200)
        for path in (
            *("/api/me", "/api/team", "/api/suggestions", "/api/status", "/api/usage"),
            *("/api/approvals", "/api/pending", "/api/inbox", "/api/waiting", "/api/events"),
            *(f"{CHAT}/{part}" for part in ("assignments", "export", "model-calls", "deliveries/{envelope}")),
            *(
                f"{CHAT}/{part}"
                for part in ("approvals/{approval}", "context/{awaited}", "pending/{pending}")
            ),
            f"{CHAT}/pending/{{pending}}/transcript",
        )
    },
    **{
        ("GET", path): (403, 403, 200)
        for path in (
            "/api/inbox/events",
            *(f"{CHAT}/{part}" for part in ("usage", "workspaces", "model-calls/outline")),
        )
    },
    # These two need a parameter.
    **{("GET", path): (403, 403, 400) for path in ("/api/purge", f"{CHAT}/excerpt")},
    ("POST", f"{CHAT}/takeover"): (403, 403, 200),
    **{("GET", path): (403, 403, 200) for path in ("/api/quotas", "/api/overview", f"{CHAT}/timers")},
    ("DELETE", f"{CHAT}/timers/{{timer}}"): (403, 403, 404),
    ("POST", "/api/retry"): (403, 403, 200),
    ("POST", "/api/quotas"): (403, 403, 204),
    ("POST", "/api/resolve"): (403, 403, 200),
    ("POST", "/api/purge"): (403, 403, 200),
    ("POST", f"{CHAT}/notes"): (403, 403, 202),
    ("POST", f"{CHAT}/fork"): (403, 403, 201),
    ("POST", f"{CHAT}/assignments/{{assignment}}/cancel"): (403, 403, 204),
    ("POST", f"{CHAT}/assignments/{{assignment}}/tell"): (403, 403, 409),  # A person reads no correction.
    ("GET", f"{CHAT}/results/{{result}}"): (403, 403, 404),  # No call has ended.
    # This team has no workspace. test_served_files.py has one that does.
    ("GET", f"{CHAT}/files"): (403, 404, 200),
    ("GET", f"{CHAT}/files.zip"): (403, 404, 200),
    ("PUT", f"{CHAT}/files.zip"): (403, 404, 400),
    ("PUT", f"{CHAT}/files/{{path}}"): (403, 404, 204),
    **{(method, f"{CHAT}/files/{{path}}"): (403, 404, 404) for method in ("GET", "DELETE")},
    ("DELETE", CHAT): (403, 403, 204),
}
# For each parameter of a path, a value that names nothing.
UNKNOWN_IDS = dict.fromkeys(
    ("turn", "approval", "envelope", "assignment", "pending", "awaited", "path", "result", "timer"), "x"
)


def api_bodies(pending):
    """By the last part of the path. `pending` is the id of an open question in a conversation of Ann's."""
    return {
        "messages": {"text": "hello"},
        "notes": {"text": "hello"},
        "tell": {"text": "hello"},
        "{approval}": {"approve": True},
        "{pending}": {"result": "Yes."},
        "resolve": {"id": pending, "result": "Yes."},
        "quotas": {"tenant": "acme", "cost": 5},
        "retry": {},
        "purge": {"owner": "ann"},
    }
