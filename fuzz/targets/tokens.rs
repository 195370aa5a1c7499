#![no_main]

foreshore_fuzz::fuzz!(TOKENS, KEY_SETS);
