#![no_main]

foreshore_fuzz::fuzz!(FRAMES, MESSAGES);
