//! The wire against itself, over real QUIC on loopback.

mod admission;
mod cluster;
mod connecting;
mod enrolment;
mod folders;
mod frames;
mod replies;
mod requests;
mod tickets;
