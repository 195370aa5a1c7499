//! The header of a NumPy `.npy` file, and the kinds of number that it can announce.

use std::io::Read;

use foreshore_model::{Error, Result};

use super::unreadable;
use crate::shown;

pub const MAGIC: &[u8] = b"\x93NUM";
/// Far more than any array of plain numbers needs.
const MOST_HEADER_BYTES: u32 = 64 << 10;

#[derive(Clone, Copy)]
enum Kind {
    Float,
    Signed,
    Unsigned,
}

/// How one component is written.
#[derive(Clone, Copy)]
pub struct Number {
    kind: Kind,
    pub size: usize,
    big_endian: bool,
}

impl Number {
    pub const LITTLE_F32: Self = Self { kind: Kind::Float, size: 4, big_endian: false };

    /// From NumPy's name for it, such as `<f4`.
    fn named(name: &str) -> Option<Self> {
        let &[order @ (b'<' | b'>' | b'|'), kind, size] = name.as_bytes() else { return None };
        let kind = match (kind, size) {
            (b'f', b'2' | b'4' | b'8') => Kind::Float,
            (b'i', b'1' | b'2' | b'4' | b'8') => Kind::Signed,
            (b'u', b'1' | b'2' | b'4' | b'8') => Kind::Unsigned,
            _ => return None,
        };
        Some(Self { kind, size: (size - b'0').into(), big_endian: order == b'>' })
    }

    pub fn read(self, bytes: &[u8]) -> f32 {
        let append = |bits: u64, byte: &u8| bits << 8 | u64::from(*byte);
        let bits = match self.big_endian {
            true => bytes.iter().fold(0, append),
            false => bytes.iter().rev().fold(0, append),
        };
        let unused = 64 - 8 * self.size;
        match (self.kind, self.size) {
            (Kind::Float, 2) => widen(bits as u16),
            (Kind::Float, 4) => f32::from_bits(bits as u32),
            (Kind::Float, _) => f64::from_bits(bits) as f32,
            (Kind::Signed, _) => ((bits << unused).cast_signed() >> unused) as f32,
            (Kind::Unsigned, _) => bits as f32,
        }
    }
}

/// The value of a 16-bit float: a sign, five bits of exponent and ten of fraction.
fn widen(half: u16) -> f32 {
    let (exponent, fraction) = (i32::from(half >> 10 & 0x1f), f32::from(half & 0x3ff));
    let size = match exponent {
        0 => fraction * 2f32.powi(-24),
        0x1f if fraction == 0.0 => f32::INFINITY,
        0x1f => f32::NAN,
        _ => (1024.0 + fraction) * 2f32.powi(exponent - 25),
    };
    if half >> 15 == 1 { -size } else { size }
}

pub struct Header {
    pub number: Number,
    pub rows: u64,
    pub dimensions: usize,
    /// Each component of every row comes before the next component, as pandas often saves them.
    pub by_column: bool,
    /// Where the numbers start.
    pub len: u64,
}

impl Header {
    /// Reads what follows [`MAGIC`].
    pub fn read(file: &mut impl Read) -> Result<Self> {
        let damaged = || Error::invalid("its .npy header is damaged; save the array again");
        let (mut version, mut len) = ([0; 4], [0; 4]);
        file.read_exact(&mut version).map_err(unreadable)?;
        let len_bytes = match version {
            [b'P', b'Y', 1, _] => 2,
            [b'P', b'Y', 2 | 3, _] => 4,
            _ => return Err(damaged()),
        };
        file.read_exact(&mut len[..len_bytes]).map_err(unreadable)?;
        let len = Some(u32::from_le_bytes(len)).filter(|len| *len <= MOST_HEADER_BYTES);
        let mut text = vec![0; len.ok_or_else(damaged)? as usize];
        file.read_exact(&mut text).map_err(unreadable)?;
        let len = (MAGIC.len() + version.len() + len_bytes + text.len()) as u64;

        // A Python dict: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
        let text = String::from_utf8_lossy(&text).replace(['\'', '"', ' '], "");
        let field = |name: &str, end: &[char]| {
            let value = text.split_once(name).and_then(|(_, rest)| rest.split(end).next());
            value.ok_or_else(damaged)
        };
        let name = field("descr:", &[',', '}'])?;
        let number = Number::named(name).ok_or_else(|| {
            Error::invalid(format!(
                "it holds {}, and not plain numbers; save `np.stack(vectors).astype('float32')`",
                shown(name)
            ))
        })?;
        let shape = field("shape:(", &[')'])?;
        let sizes = shape.split_terminator(',').map(|size| size.trim_end_matches('L').parse());
        let [rows, dimensions] = sizes.collect::<Result<Vec<u64>, _>>().map_err(|_| damaged())?[..]
        else {
            return Err(Error::invalid(format!(
                "its shape is ({shape}), and not (rows, dimensions); save `array.reshape(rows, -1)`"
            )));
        };
        let by_column = field("fortran_order:", &[',', '}'])? == "True";
        Ok(Self {
            number,
            rows,
            dimensions: dimensions.try_into().unwrap_or(usize::MAX),
            by_column,
            len,
        })
    }
}
