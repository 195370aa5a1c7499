//! The data API, load, trust, and files, through real processes.
