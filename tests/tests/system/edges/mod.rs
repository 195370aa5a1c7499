//! Edges: copies, the outbox, relays, forks and fleets.
