//! The sandbox against real components: first-party plugins, and probes that misbehave.

mod containment;
mod counter;
mod data;
mod fixture;
mod inline;
mod loading;
mod metrics;
mod queries;
