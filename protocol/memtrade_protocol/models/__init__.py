"""The requests and replies of the broker's API. Fields end in their unit."""

from memtrade_protocol.models.accounts import Account, AccountCreate, IssuedToken, LedgerEntry, Role, Token, TokenCreate, TransferCreate
from memtrade_protocol.models.common import Page, Problem, Reply, Request
from memtrade_protocol.models.leases import ANY_ZONE, Event, FailureReport, Grant, GrantSlabs, LatencyReport, Lease, LeaseCreate, LeaseReport, LeaseState, LeaseUpdate, Revocation, Weights
from memtrade_protocol.models.prices import Price, PricePoint, Quote
from memtrade_protocol.models.producers import Assignment, Assignments, GrantStatus, Heartbeat, Producer, ProducerDrain, ProducerRegister, ProducerState

__all__ = ['ANY_ZONE', 'Account', 'AccountCreate', 'Assignment', 'Assignments', 'Event', 'FailureReport', 'Grant', 'GrantSlabs', 'GrantStatus', 'Heartbeat', 'IssuedToken', 'LatencyReport', 'Lease', 'LeaseCreate', 'LeaseReport', 'LeaseState', 'LeaseUpdate', 'LedgerEntry', 'Page', 'Price', 'PricePoint', 'Problem', 'Producer', 'ProducerDrain', 'ProducerRegister', 'ProducerState', 'Quote', 'Reply', 'Request', 'Revocation', 'Role', 'Token', 'TokenCreate', 'TransferCreate', 'Weights']
