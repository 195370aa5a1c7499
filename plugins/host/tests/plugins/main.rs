//! The sandbox against real components: the first-party counter, and a probe that misbehaves.

mod containment;
mod counter;
mod data;
mod fixture;
mod loading;
