//! Seeded property tests, which ask Foreshore and SQLite the same questions of the same items.

mod filters;
mod groups;
mod order;
mod twins;
