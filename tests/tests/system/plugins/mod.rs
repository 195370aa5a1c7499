//! Functions and policies, as deployed components.
