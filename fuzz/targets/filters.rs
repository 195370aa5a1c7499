#![no_main]

foreshore_fuzz::fuzz!(FILTERS);
