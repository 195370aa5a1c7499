//! The component model's canonical ABI, for the types that the contract uses.
//!
//! A value is *lifted* out of a plugin, or *lowered* into it. In memory it is laid out as C would lay
//! it out, and a list or string is an address and a length. As arguments it is *flat*: one core value
//! for each number in it. Flat values are treated here as a layout in which every number takes 8
//! bytes, so one [`Reader`] serves both forms.

use crate::backend::{Error, Result, bail, ensure};
use crate::limits::Budget;

/// More flat arguments than this are passed in memory.
const MAX_FLAT_ARGUMENTS: usize = 16;
const FLAT_BYTES: usize = 8;

/// A plugin's memory and its allocator. Each method fails outside that memory.
pub(crate) trait Guest {
    fn read(&self, address: u32, len: usize) -> Result<Vec<u8>>;
    fn write(&self, address: u32, bytes: &[u8]) -> Result<()>;
    fn allocate(&self, len: usize, align: usize) -> Result<u32>;
    /// The most that is lifted at once. Lists may overlap, and must not cost the host a multiple of
    /// the plugin's memory.
    fn max_lifted(&self) -> usize;
}

/// Takes flat arguments, and returns a flat result if it has one.
pub(crate) type HostFunction = fn(&dyn Guest, &[u64]) -> Result<i64>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub size: usize,
    pub align: usize,
    /// The number of core values.
    pub flat: usize,
}

const fn max(a: usize, b: usize) -> usize {
    if a > b { a } else { b }
}

impl Layout {
    const EMPTY: Self = Self { size: 0, align: 1, flat: 0 };
    const LIST: Self = Self { size: 8, align: 4, flat: 2 };

    pub const fn record(mut fields: &[Self]) -> Self {
        let Self { mut size, mut align, mut flat } = Self::EMPTY;
        while let [field, rest @ ..] = fields {
            size = size.next_multiple_of(field.align) + field.size;
            (align, flat, fields) = (max(align, field.align), flat + field.flat, rest);
        }
        Self { size: size.next_multiple_of(align), align, flat }
    }

    /// A byte for the case, and then room for the payload of any.
    pub const fn variant(mut cases: &[Self]) -> Self {
        let Self { mut size, mut align, mut flat } = Self::EMPTY;
        while let [case, rest @ ..] = cases {
            (size, align) = (max(size, case.size), max(align, case.align));
            (flat, cases) = (max(flat, case.flat), rest);
        }
        Self::record(&[u8::LAYOUT, Self { size, align, flat }])
    }

    fn flattened(self) -> Self {
        Self { size: self.flat * FLAT_BYTES, align: FLAT_BYTES, ..self }
    }
}

pub(crate) trait Value: Sized {
    const LAYOUT: Layout;

    fn lift(from: &mut Reader) -> Result<Self>;
    fn lower(&self, to: &mut Writer) -> Result<()>;

    fn lift_all(from: &mut Reader, len: usize) -> Result<Vec<Self>> {
        (0..len).map(|_| from.read()).collect()
    }

    fn store_all(guest: &dyn Guest, address: u32, values: &[Self]) -> Result<()> {
        let mut to = Writer { guest, bytes: Vec::with_capacity(values.len() * Self::LAYOUT.size) };
        values.iter().try_for_each(|value| to.write(value))?;
        guest.write(address, &to.bytes)
    }
}

/// Lifts values in order from a copy of their bytes.
pub(crate) struct Reader<'a> {
    guest: &'a dyn Guest,
    budget: &'a mut Budget,
    bytes: Vec<u8>,
    at: usize,
    is_flat: bool,
}

impl<'a> Reader<'a> {
    /// Over `len` values that lie end to end in the plugin's memory.
    fn of<T: Value>(
        guest: &'a dyn Guest,
        budget: &'a mut Budget,
        address: u32,
        len: usize,
    ) -> Result<Self> {
        check_alignment::<T>(address)?;
        budget.spend(len.saturating_mul(T::LAYOUT.size.max(size_of::<T>())))?;
        let bytes = guest.read(address, len * T::LAYOUT.size)?;
        Ok(Self { guest, budget, bytes, at: 0, is_flat: false })
    }

    fn layout<T: Value>(&self) -> Layout {
        if self.is_flat { T::LAYOUT.flattened() } else { T::LAYOUT }
    }

    pub fn read<T: Value>(&mut self) -> Result<T> {
        let Layout { size, align, .. } = self.layout::<T>();
        let start = self.at.next_multiple_of(align);
        self.at = start;
        let value = T::lift(self);
        self.at = start + size;
        value
    }

    /// Reads which case of `T` is here, and moves to its payload.
    pub fn case<T: Value>(&mut self) -> Result<u32> {
        let payload = self.at + self.layout::<T>().align;
        let case = self.small();
        self.at = payload;
        case
    }

    /// A number that takes one byte in memory, and a whole `i32` when it is flat.
    fn small(&mut self) -> Result<u32> {
        if self.is_flat { self.read() } else { self.read::<u8>().map(Into::into) }
    }

    fn peek<const N: usize>(&self) -> Result<[u8; N]> {
        let bytes = self.bytes.get(self.at..).and_then(<[u8]>::first_chunk);
        bytes.copied().ok_or_else(|| Error::msg("passed too few arguments"))
    }
}

/// Lowers values in order into bytes for the plugin's memory.
pub(crate) struct Writer<'a> {
    guest: &'a dyn Guest,
    bytes: Vec<u8>,
}

impl Writer<'_> {
    pub fn write<T: Value>(&mut self, value: &T) -> Result<()> {
        let start = self.bytes.len().next_multiple_of(T::LAYOUT.align);
        self.bytes.resize(start, 0);
        value.lower(self)?;
        self.bytes.resize(start + T::LAYOUT.size, 0);
        Ok(())
    }

    /// Writes which case of `T` follows, and moves to its payload.
    pub fn case<T: Value>(&mut self, case: u8) {
        let payload = self.bytes.len() + T::LAYOUT.align;
        self.bytes.push(case);
        self.bytes.resize(payload, 0);
    }
}

fn check_alignment<T: Value>(address: u32) -> Result<()> {
    ensure!((address as usize).is_multiple_of(T::LAYOUT.align), "passed an unaligned address");
    Ok(())
}

fn lifting_budget(guest: &dyn Guest) -> Budget {
    Budget::new(guest.max_lifted(), "bytes passed to the host at once")
}

/// Lifts the value at `address`.
pub(crate) fn load<T: Value>(guest: &dyn Guest, address: u32) -> Result<T> {
    Reader::of::<T>(guest, &mut lifting_budget(guest), address, 1)?.read()
}

/// Lowers a list into memory that the plugin allocates, and returns its address and length.
pub(crate) fn store_list<T: Value>(guest: &dyn Guest, values: &[T]) -> Result<[u32; 2]> {
    let address = guest.allocate(values.len() * T::LAYOUT.size, T::LAYOUT.align)?;
    check_alignment::<T>(address)?;
    T::store_all(guest, address, values)?;
    Ok([address, values.len() as u32])
}

/// Answers a plugin's call of a host function. `A` is a record of its arguments.
pub(crate) fn serve<A: Value, R: Value>(
    guest: &dyn Guest,
    flat: &[u64],
    function: impl FnOnce(A) -> Result<R>,
) -> Result<i64> {
    let address = |flat: Option<&u64>| flat.map_or(0, |it| *it as u32);
    let arguments = if A::LAYOUT.flat > MAX_FLAT_ARGUMENTS {
        load(guest, address(flat.first()))?
    } else {
        let bytes = flat.iter().flat_map(|it| it.to_le_bytes()).collect();
        Reader { guest, budget: &mut lifting_budget(guest), bytes, at: 0, is_flat: true }.read()?
    };
    let mut result = Writer { guest, bytes: Vec::new() };
    result.write(&function(arguments)?)?;
    if R::LAYOUT.flat <= 1 {
        return Ok(result.bytes.iter().rfold(0, |high, low| (high << 8) | i64::from(*low)));
    }
    // A larger result goes where the last argument says.
    check_alignment::<R>(address(flat.last()))?;
    guest.write(address(flat.last()), &result.bytes).map(|()| 0)
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Value for $number {
            const LAYOUT: Layout =
                Layout { size: size_of::<Self>(), align: size_of::<Self>(), flat: 1 };

            fn lift(from: &mut Reader) -> Result<Self> {
                from.peek().map(Self::from_le_bytes)
            }

            fn lower(&self, to: &mut Writer) -> Result<()> {
                to.bytes.extend_from_slice(&self.to_le_bytes());
                Ok(())
            }
        }
    )*};
}

// The contract has `f32` only in memory. Flat, it would arrive as a number and not as its bits.
numbers!(u32, u64, i64, f32);

impl Value for u8 {
    const LAYOUT: Layout = Layout { size: 1, align: 1, flat: 1 };

    fn lift(from: &mut Reader) -> Result<Self> {
        from.peek().map(|[byte]| byte)
    }

    fn lower(&self, to: &mut Writer) -> Result<()> {
        to.bytes.push(*self);
        Ok(())
    }

    fn lift_all(from: &mut Reader, _: usize) -> Result<Vec<Self>> {
        Ok(std::mem::take(&mut from.bytes))
    }

    fn store_all(guest: &dyn Guest, address: u32, values: &[Self]) -> Result<()> {
        guest.write(address, values)
    }
}

impl Value for bool {
    const LAYOUT: Layout = u8::LAYOUT;

    fn lift(from: &mut Reader) -> Result<Self> {
        Ok(from.small()? != 0)
    }

    fn lower(&self, to: &mut Writer) -> Result<()> {
        to.write(&u8::from(*self))
    }
}

impl Value for () {
    const LAYOUT: Layout = Layout::EMPTY;

    fn lift(_: &mut Reader) -> Result<Self> {
        Ok(())
    }

    fn lower(&self, _: &mut Writer) -> Result<()> {
        Ok(())
    }
}

impl<T: Value> Value for Vec<T> {
    const LAYOUT: Layout = Layout::LIST;

    fn lift(from: &mut Reader) -> Result<Self> {
        let (address, len) = (from.read()?, from.read::<u32>()? as usize);
        T::lift_all(&mut Reader::of::<T>(from.guest, from.budget, address, len)?, len)
    }

    fn lower(&self, to: &mut Writer) -> Result<()> {
        store_list(to.guest, self)?.iter().try_for_each(|it| to.write(it))
    }
}

impl Value for String {
    const LAYOUT: Layout = Layout::LIST;

    fn lift(from: &mut Reader) -> Result<Self> {
        Self::from_utf8(from.read()?).map_err(|_| Error::msg("passed a string that is not UTF-8"))
    }

    fn lower(&self, to: &mut Writer) -> Result<()> {
        store_list(to.guest, self.as_bytes())?.iter().try_for_each(|it| to.write(it))
    }
}

pub(crate) fn no_such_case<T>(case: u32) -> Result<T> {
    bail!("passed case {case} of a type that has fewer")
}

/// Makes an enum a [`Value`]. Each case is `NUMBER => Case`, or `NUMBER => Case(binding: Type)`.
macro_rules! variant {
    ($name:ident $(<$($generic:ident),*>)? {
        $($number:literal => $case:ident $(($payload:ident: $ty:ty))?),* $(,)?
    }) => {
        impl $(<$($generic: Value),*>)? Value for $name $(<$($generic),*>)? {
            const LAYOUT: Layout = Layout::variant(&[$($(<$ty>::LAYOUT,)?)*]);

            fn lift(from: &mut Reader) -> Result<Self> {
                match from.case::<Self>()? {
                    $($number => Ok(Self::$case $((from.read::<$ty>()?))?),)*
                    other => no_such_case(other),
                }
            }

            fn lower(&self, to: &mut Writer) -> Result<()> {
                match self {
                    $(Self::$case $(($payload))? => {
                        to.case::<Self>($number);
                        $(to.write($payload)?;)?
                    })*
                }
                Ok(())
            }
        }
    };
}

/// Declares structs that are [`Value`]s, with their fields in the order of the contract.
macro_rules! records {
    ($($name:ident { $($field:ident: $ty:ty),* $(,)? })*) => {$(
        pub(crate) struct $name {
            $(pub $field: $ty,)*
        }

        // A record may have no fields.
        #[allow(unused_variables)]
        impl Value for $name {
            const LAYOUT: Layout = Layout::record(&[$(<$ty>::LAYOUT),*]);

            fn lift(from: &mut Reader) -> Result<Self> {
                Ok(Self { $($field: from.read()?),* })
            }

            fn lower(&self, to: &mut Writer) -> Result<()> {
                $(to.write(&self.$field)?;)*
                Ok(())
            }
        }
    )*};
}

pub(crate) use {records, variant};

variant!(Option<T> { 0 => None, 1 => Some(value: T) });
variant!(Result<T, E> { 0 => Ok(value: T), 1 => Err(error: E) });
