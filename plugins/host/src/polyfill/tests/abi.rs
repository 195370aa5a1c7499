use std::cell::RefCell;

use crate::backend::{Error, Result};
use crate::polyfill::abi::{
    Guest, Layout, Reader, Value, Writer, load, no_such_case, records, serve, store_list, variant,
};

/// A memory whose allocator adds to its end.
struct Memory(RefCell<Vec<u8>>);

impl Memory {
    fn of(words: &[u32]) -> Self {
        Self(RefCell::new(words.iter().flat_map(|word| word.to_le_bytes()).collect()))
    }
}

impl Guest for Memory {
    fn read(&self, address: u32, len: usize) -> Result<Vec<u8>> {
        let bytes = self.0.borrow().get(address as usize..address as usize + len).map(Vec::from);
        bytes.ok_or_else(|| Error::msg("out of bounds"))
    }

    fn write(&self, address: u32, bytes: &[u8]) -> Result<()> {
        self.0.borrow_mut()[address as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn allocate(&self, len: usize, align: usize) -> Result<u32> {
        let address = self.0.borrow().len().next_multiple_of(align);
        self.0.borrow_mut().resize(address + len, 0xff);
        Ok(address as u32)
    }

    fn max_lifted(&self) -> usize {
        1000
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Expiry {
    Never,
    At(i64),
}

variant!(Expiry { 0 => Never, 1 => At(time: i64) });

records! {
    Sample { name: String, expiry: Expiry, vector: Option<Vec<f32>>, is_set: bool }
    Wide { a: Sample, b: Sample, c: u32 }
}

const TEA: u32 = u32::from_le_bytes(*b"tea!");

#[test]
fn a_record_is_laid_out_as_the_canonical_abi_says() {
    assert_eq!(Sample::LAYOUT, Layout { size: 40, align: 8, flat: 8 });
    let memory = Memory::of(&[]);
    let (name, vector) = ("tea!".into(), Some(vec![1.5]));
    let sample = Sample { name, expiry: Expiry::At(-2), vector, is_set: true };
    assert_eq!(store_list(&memory, &[sample]).unwrap(), [0, 1]);
    let words = [40, 4, 1, 0, u32::MAX - 1, u32::MAX, 1, 44, 1, 1, TEA, 1.5f32.to_bits()];
    assert_eq!(memory.0, Memory::of(&words).0);

    let Sample { name, expiry, vector, is_set } = load(&memory, 0).unwrap();
    assert_eq!((&*name, expiry, vector, is_set), ("tea!", Expiry::At(-2), Some(vec![1.5]), true));
}

#[test]
fn a_flat_case_takes_the_room_of_the_largest() {
    let result = serve(&Memory::of(&[TEA]), &[0, 3, 0, 77, 0, 77, 77, 1], |it: Sample| {
        assert_eq!(
            (&*it.name, it.expiry, it.vector, it.is_set),
            ("tea", Expiry::Never, None, true)
        );
        Ok(-5i64)
    });
    assert_eq!(result.unwrap(), -5);
}

#[test]
fn many_arguments_and_a_large_result_pass_through_memory() {
    let mut words = [0; 26];
    words[20] = 7;
    let memory = Memory::of(&words);
    serve(&memory, &[0, 88], |it: Wide| Ok(Some(it.c + 1))).unwrap();
    assert_eq!(load::<Option<u32>>(&memory, 88).unwrap(), Some(8));
}

#[test]
fn malformed_values_are_refused() {
    fn refusal<T: Value>(words: &[u32]) -> String {
        load::<T>(&Memory::of(words), 0).err().expect("it is malformed").to_string()
    }
    assert!(refusal::<String>(&[8, 1, 0xff]).contains("not UTF-8"));
    assert!(refusal::<String>(&[8, 5, TEA]).contains("out of bounds"));
    assert!(refusal::<Vec<f32>>(&[6, 1, 0]).contains("unaligned"));
    assert!(refusal::<Option<u32>>(&[2, 0]).contains("case 2"));
    assert!(refusal::<Vec<String>>(&[0, u32::MAX]).contains("limit of 1000 bytes"));
    // Ten strings, each of the same 100 bytes.
    let overlapping = [&[8, 10][..], &[8, 100].repeat(10), &[0; 25]].concat();
    assert!(refusal::<Vec<String>>(&overlapping).contains("limit of 1000 bytes"));
}
