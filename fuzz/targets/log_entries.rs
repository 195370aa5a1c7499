#![no_main]

foreshore_fuzz::fuzz!(BATCHES, RAFT_RECORDS);
