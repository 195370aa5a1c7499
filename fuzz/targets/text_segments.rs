#![no_main]

foreshore_fuzz::fuzz!(TEXT_SEGMENTS);
