"""Refusals. Raising one rolls back its transaction and becomes an RFC 9457 reply."""

import math


class Refusal(Exception):
    status = 400

    def __init__(self, code: str, detail: str, constraint: str | None = None) -> None:
        super().__init__(detail)
        self.code = code
        self.detail = detail
        self.constraint = constraint


class Unauthenticated(Refusal):
    status = 401


class PaymentRequired(Refusal):
    status = 402


class Forbidden(Refusal):
    status = 403


class NotFound(Refusal):
    """Also the answer for what belongs to another tenant, so that ids reveal nothing."""

    status = 404

    def __init__(self, noun: str, item_id: str) -> None:
        super().__init__("not_found", f"there is no {noun} {item_id}; check the id and the token")


class Conflict(Refusal):
    status = 409


class Invalid(Refusal):
    status = 422


class TooManyRequests(Refusal):
    status = 429

    def __init__(self, cause: str, wait_seconds: float) -> None:
        self.retry_seconds = math.ceil(wait_seconds)
        super().__init__("rate_limited", f"{cause}; try again in {self.retry_seconds} s")


class Unavailable(Refusal):
    status = 503
