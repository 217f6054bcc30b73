"""Callboard runs a team of language-model agents as Ray actors. Importing it does not import Ray."""

from callboard import filters
from callboard.cluster.lifecycle.plan import Supervision
from callboard.cluster.lifecycle.status import ActorStatus, ReleaseStatus, Status
from callboard.messages.errors import (
    Blocked,
    Busy,
    CallboardError,
    ClusterError,
    Conflict,
    ConversationClosed,
    Diverged,
    Forbidden,
    InvalidInput,
    LimitReached,
    NotFound,
    StoreError,
    TeamError,
    ToolFailed,
    TurnFailed,
    WorkerAsked,
    WorkerFailed,
)
from callboard.messages.events import Assignment, Delivery, Event, Received, Reply, Summary, Waiting
from callboard.messages.files.files import Files
from callboard.messages.model_calls import ModelItem, RecordedCall
from callboard.messages.quotas import Quota, QuotaUse
from callboard.messages.schedules import Timer
from callboard.messages.timings import Queue, Seconds, Timing
from callboard.messages.transcript import Attachment, Citation, Entry
from callboard.messages.usage import Spending, Usage
from callboard.messages.waits import Approval, Pending
from callboard.runtime.batches.items import Item, Outcome
from callboard.runtime.blocking import BlockingConversation, BlockingRuntime
from callboard.runtime.conversation import Conversation
from callboard.runtime.retries import Retried
from callboard.runtime.runtime import Runtime
from callboard.team.agent import Agent, Placement
from callboard.team.context import Context, ModelCall, ToolCall, Transfer
from callboard.team.edges import Handoff, Worker
from callboard.team.limits import Limits
from callboard.team.mcp import MCPServer
from callboard.team.model import Model, Price, Retries
from callboard.team.person import Person
from callboard.team.remote import Remote
from callboard.team.team import Team
from callboard.team.toolkit import Toolkit
from callboard.team.tools import OutcomeUnknown, Tool, tool
from callboard.team.workflow import Workflow, workflow
from callboard.team.workflow_context import WorkflowContext
from callboard.toolkits.bubblewrap import Bubblewrap
from callboard.toolkits.sandbox import CommandResult, Sandbox
from callboard.toolkits.schedules import Schedules
from callboard.toolkits.workspace import Workspace

__all__ = [
    "ActorStatus",
    "Agent",
    "Approval",
    "Assignment",
    "Attachment",
    "Blocked",
    "BlockingConversation",
    "BlockingRuntime",
    "Bubblewrap",
    "Busy",
    "CallboardError",
    "Citation",
    "ClusterError",
    "CommandResult",
    "Conflict",
    "Context",
    "Conversation",
    "ConversationClosed",
    "Delivery",
    "Diverged",
    "Entry",
    "Event",
    "Files",
    "Forbidden",
    "Handoff",
    "InvalidInput",
    "Item",
    "LimitReached",
    "Limits",
    "MCPServer",
    "Model",
    "ModelCall",
    "ModelItem",
    "NotFound",
    "Outcome",
    "OutcomeUnknown",
    "Pending",
    "Person",
    "Placement",
    "Price",
    "Queue",
    "Quota",
    "QuotaUse",
    "Received",
    "RecordedCall",
    "ReleaseStatus",
    "Remote",
    "Reply",
    "Retried",
    "Retries",
    "Runtime",
    "Sandbox",
    "Schedules",
    "Seconds",
    "Spending",
    "Status",
    "StoreError",
    "Summary",
    "Supervision",
    "Team",
    "TeamError",
    "Timer",
    "Timing",
    "Tool",
    "ToolCall",
    "ToolFailed",
    "Toolkit",
    "Transfer",
    "TurnFailed",
    "Usage",
    "Waiting",
    "Worker",
    "WorkerAsked",
    "WorkerFailed",
    "Workflow",
    "WorkflowContext",
    "Workspace",
    "filters",
    "tool",
    "workflow",
]
