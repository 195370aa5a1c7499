//! Inputs that once broke a check.

use foreshore_model::codec::Encode;
use foreshore_model::commit::Batch;
use foreshore_model::merge::{Cell, Content};
use foreshore_model::{LargeValue, Timestamp, Value, limits};
use foreshore_parsers::*;
use foreshore_state::keys;

#[test]
#[should_panic(expected = "8 bytes of input took 1000 of memory")]
fn memory_over_a_budget_is_noticed_even_once_it_is_freed() {
    let budget = Budget { fixed: 100, per_byte: 100 };
    budget.hold(8, || drop(std::hint::black_box(vec![0u8; 1000])));
}

#[test]
fn a_stored_value_that_claims_to_be_over_the_limit_is_damaged() {
    let is_read = |len| {
        let value = Value::Large(LargeValue { len, ..samples::large_value() });
        let cell = Cell { content: Some(Content { value, vector: None }), ..samples::cell("") };
        let key = keys::item(&samples::stock(), "large", b"");
        (STORED_ITEMS.check)(&[&[key.len() as u8], &key[..], &cell.to_bytes()].concat())
    };
    let limit = limits::VALUE.max as u64;
    assert_eq!([limit, limit + 1, u64::MAX].map(is_read), [true, false, false]);
}

#[test]
fn a_batch_from_either_end_of_time_is_applied() {
    for time in [Timestamp::MIN, Timestamp::MIN.next(), Timestamp::MAX] {
        let batch = Batch { time, ..samples::batches()[0].clone() };
        assert!((BATCHES.check)(&batch.to_bytes()), "{time}");
    }
}
