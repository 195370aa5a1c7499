#![no_main]

foreshore_fuzz::fuzz!(FILTERS, TEXT_FORMS);
