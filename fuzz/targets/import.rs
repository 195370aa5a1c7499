#![no_main]

foreshore_fuzz::fuzz!(IMPORT_ROWS, IMPORT_VECTORS);
