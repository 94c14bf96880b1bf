//! Redis's protocol and commands, over any keyspace.
