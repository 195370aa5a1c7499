#![no_main]

foreshore_fuzz::fuzz!(VECTOR_SEGMENTS, BACKUP_SEGMENTS);
