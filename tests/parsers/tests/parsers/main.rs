mod faults;
mod mutations;
