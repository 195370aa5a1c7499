#![no_main]

foreshore_fuzz::fuzz!(STORED_ITEMS);
