//! One file, as it was written and as it was synced.

use std::sync::Arc;

use imbl::OrdMap;

use crate::rng::SeededRng;

const PAGE: usize = 4096;
const SECTOR: usize = 512;

/// A file's bytes. Pages of zeros are left out.
#[derive(Clone, Default)]
struct Image {
    len: u64,
    pages: OrdMap<u64, Arc<[u8; PAGE]>>,
}

/// The parts of `len` bytes from `offset`: each page, the range in it, and the range in the bytes.
fn spans(offset: u64, len: usize) -> impl Iterator<Item = (u64, usize, std::ops::Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let at = offset + done as u64;
        let within = at as usize % PAGE;
        let part = done..len.min(done + PAGE - within);
        done = part.end;
        (!part.is_empty()).then_some((at / PAGE as u64, within, part))
    })
}

impl Image {
    fn read(&self, offset: u64, out: &mut [u8]) {
        for (page, within, part) in spans(offset, out.len()) {
            let page = self.pages.get(&page).map_or(&[0; PAGE], |page| page);
            out[part.clone()].copy_from_slice(&page[within..][..part.len()]);
        }
    }

    fn change(&mut self, change: &Change) {
        match change {
            Change::Write(offset, bytes) => {
                self.len = self.len.max(offset + bytes.len() as u64);
                for (page, within, part) in spans(*offset, bytes.len()) {
                    let page = self.pages.entry(page).or_insert_with(|| Arc::new([0; PAGE]));
                    Arc::make_mut(page)[within..][..part.len()].copy_from_slice(&bytes[part]);
                }
            }
            Change::Resize(len) => {
                // The rest of the last page must read as zeros if the file grows again.
                if let Some(last) = self.pages.get_mut(&(len / PAGE as u64)) {
                    Arc::make_mut(last)[*len as usize % PAGE..].fill(0);
                }
                self.len = *len;
                self.pages = self.pages.split(&len.div_ceil(PAGE as u64)).0;
            }
        }
    }
}

#[derive(Clone)]
pub enum Change {
    Write(u64, Vec<u8>),
    Resize(u64),
}

#[derive(Clone, Default)]
pub struct File {
    written: Image,
    synced: Image,
    unsynced: Vec<Change>,
    /// The number of a sector that cannot be read until it is written.
    bad_sector: Option<u64>,
}

impl File {
    pub fn len(&self) -> u64 {
        self.written.len
    }

    /// Without its holes.
    pub fn size(&self) -> u64 {
        (self.written.pages.len() * PAGE) as u64
    }

    pub fn read(&self, offset: u64, out: &mut [u8]) {
        self.written.read(offset, out);
    }

    pub fn contents(&self) -> Vec<u8> {
        let mut contents = vec![0; self.len() as usize];
        self.read(0, &mut contents);
        contents
    }

    /// The offset of the last byte that is not zero.
    pub fn last_used(&self) -> Option<usize> {
        self.contents().iter().rposition(|byte| *byte != 0)
    }

    pub fn is_readable(&self, offset: u64, len: usize) -> bool {
        let sectors = offset / SECTOR as u64..(offset + len as u64).div_ceil(SECTOR as u64);
        self.bad_sector.is_none_or(|bad| !sectors.contains(&bad))
    }

    pub fn change(&mut self, change: Change) {
        if matches!(&change, Change::Write(offset, bytes) if !self.is_readable(*offset, bytes.len()))
        {
            self.bad_sector = None;
        }
        self.written.change(&change);
        self.unsynced.push(change);
    }

    pub fn sync(&mut self) {
        self.synced = self.written.clone();
        self.unsynced.clear();
    }

    /// Flips one bit, mostly near the start of a page, where it means most.
    pub fn rot(&mut self, rng: &SeededRng) {
        let page = rng.pick(&self.written.pages.keys().copied().collect::<Vec<_>>());
        let offset = page * PAGE as u64 + rng.below(rng.pick(&[64, 320, PAGE])) as u64;
        let mut byte = [0];
        self.read(offset, &mut byte);
        self.change(Change::Write(offset, vec![byte[0] ^ 1 << rng.below(8)]));
        self.sync();
    }

    /// Flips a bit, wipes a sector or makes one unreadable, often near the end of what is used.
    pub fn rot_anywhere(&mut self, rng: &SeededRng) {
        let (mut contents, last) = (self.contents(), self.last_used().unwrap());
        let offset = last - rng.below(rng.pick(&[last, last, last.min(400)]) + 1);
        let is_one_bit = rng.chance(0.6);
        if is_one_bit {
            contents[offset] ^= 1 << rng.below(8);
        } else {
            contents.chunks_mut(SECTOR).nth(offset / SECTOR).unwrap().fill(0);
        }
        self.change(Change::Write(0, contents));
        self.sync();
        self.bad_sector = (!is_one_bit && rng.chance(0.5)).then_some((offset / SECTOR) as u64);
    }

    pub fn lose_power(&mut self, rng: &SeededRng) {
        let survival = rng.pick(&[0.0, 0.5, 0.95]);
        for change in self.unsynced.drain(..) {
            let parts = match change {
                Change::Write(offset, bytes) => (offset..)
                    .step_by(SECTOR)
                    .zip(bytes.chunks(SECTOR))
                    .map(|(offset, sector)| Change::Write(offset, sector.into()))
                    .collect(),
                resize => vec![resize],
            };
            parts.iter().filter(|_| rng.chance(survival)).for_each(|it| self.synced.change(it));
        }
        self.written = self.synced.clone();
    }
}
