#![no_main]

foreshore_fuzz::fuzz!(TICKETS);
