//! Inputs that once broke a check.

use foreshore_parsers::*;

#[test]
#[should_panic(expected = "8 bytes of input took 1000 of memory")]
fn memory_over_a_budget_is_noticed_even_once_it_is_freed() {
    let budget = Budget { fixed: 100, per_byte: 100 };
    budget.hold(8, || drop(std::hint::black_box(vec![0u8; 1000])));
}
