"""A fan-out of 200 with LangGraph's `Send`, on its SQLite checkpointer. Prints a line of JSON."""

import json
import operator
import sys
import tempfile
import time
from typing import Annotated, TypedDict

import openai
import uvloop
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from benchmarks.overhead.drive import cpu_seconds

_WIDTH = 200
_RUNS = 15


class State(TypedDict):
    answers: Annotated[list[str], operator.add]


async def main(url: str) -> dict[str, float]:
    http = openai.DefaultAioHttpClient()
    model = ChatOpenAI(model="m", base_url=f"{url}/0", api_key="none", streaming=True, http_async_client=http)

    async def worker(task: str) -> State:
        return {"answers": [(await model.ainvoke(task)).content]}

    builder = StateGraph(State).add_node("worker", worker)
    builder.add_conditional_edges(
        START, lambda _: [Send("worker", f"Item {n}") for n in range(_WIDTH)], ["worker"]
    )
    with tempfile.TemporaryDirectory() as folder:
        async with http, AsyncSqliteSaver.from_conn_string(f"{folder}/bench.db") as saver:
            graph = builder.compile(checkpointer=saver)
            for run in range(1 + _RUNS):
                if run == 1:  # The first warms up.
                    spent, began = sum(cpu_seconds().values()), time.perf_counter()
                state = await graph.ainvoke({"answers": []}, {"configurable": {"thread_id": str(run)}})
                assert state["answers"].count("Done.") == _WIDTH
            seconds, spent = time.perf_counter() - began, sum(cpu_seconds().values()) - spent
    return {"ms_200": 1_000 * seconds / _RUNS / _WIDTH, "cpu_ms_200": 1_000 * spent / _RUNS / _WIDTH}


if __name__ == "__main__":
    print(json.dumps(uvloop.run(main(sys.argv[1]))))
