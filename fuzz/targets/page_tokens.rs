#![no_main]

foreshore_fuzz::fuzz!(PAGE_TOKENS);
