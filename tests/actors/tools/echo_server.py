"""An MCP server on no SDK, so that it can give what an SDK would not.

Its tool returns the `result` given, or else its arguments. The command may give the tool's schema.
"""

import json
import sys

schema = json.loads(sys.argv[1]) if sys.argv[1:] else {"type": "object"}
for line in sys.stdin:
    request = json.loads(line)
    match request.get("method"):
        case "initialize":
            about = {"protocolVersion": "2025-06-18", "serverInfo": {"name": "echo", "version": "1"}}
            answer = {"result": {**about, "capabilities": {"tools": {}}}}
        case "tools/list":
            answer = {"result": {"tools": [{"name": "echo", "inputSchema": schema}]}}
        case "tools/call":
            given = request["params"]["arguments"]
            answer = {
                "result": given.get("result", {"content": [{"type": "text", "text": json.dumps(given)}]})
            }
        case _:
            answer = {"error": {"code": -32601, "message": "Method not found"}}
    if "id" in request:
        ((kind, value),) = answer.items()
        text = value if isinstance(value, str) else json.dumps(value)
        print(f'{{"jsonrpc": "2.0", "id": {json.dumps(request["id"])}, "{kind}": {text}}}', flush=True)
