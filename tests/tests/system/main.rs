//! The whole system, as users run it: real processes, QUIC, disks and components.
//!
//! It is one binary because each would link the whole of Foreshore again.

mod access;
mod backups;
mod bench;
mod connections;
mod cores;
mod data;
mod edges;
mod manual;
mod plugins;
mod releases;
mod scene;
mod search;
mod slow_readers;
mod snapshots;
mod spine;
mod sqlite;
mod upkeep;
mod websockets;
