"""The audit log: who changed what, when and from where."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from memtrade_protocol.models.accounts import Role
from memtrade_protocol.models.common import Reply

AuditOutcome = Literal["done", "refused"]


class AuditEntry(Reply):
    id: int
    created_at: datetime
    action: str = Field(description="The route's operation id, such as `record_deposit`.")
    outcome: AuditOutcome
    refusal: str | None = Field(description="The problem's code, if it was refused.")
    subject_id: str | None = Field(description="The account, token, lease or producer acted on.")
    details: dict[str, Any] = Field(description="What was asked for. Never a secret.")
    token_id: str | None = Field(description="Who did it. None for a command on the database.")
    token_name: str | None
    role: Role | None
    account_id: str | None = Field(description="The token's account.")
    account_name: str | None
    address: str | None = Field(description="The caller's, as seen through trusted proxies.")
