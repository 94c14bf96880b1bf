//! What a Redis-protocol server needs beyond a plain cache's operations.
